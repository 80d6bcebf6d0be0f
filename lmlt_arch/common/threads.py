"""Runs work in threads ahead of its consumer, in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """Returns how many cores this process may run on, as under `taskset` or Slurm."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def background(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Yields a pool that does not wait for its threads at the end, so that Ctrl-C is quick."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def ahead(
    pool: ThreadPoolExecutor, work: Callable[[Item], Result], items: Iterable[Item], lead: int
) -> Iterator[Future[Result]]:
    """Yields futures in the order of `items`, and keeps `lead` further ones running."""
    started: deque[Future[Result]] = deque()
    for item in items:
        started.append(pool.submit(work, item))
        if len(started) > lead:
            yield started.popleft()
    yield from started


def prefetched(thread: ThreadPoolExecutor, items: Iterator[Item], lead: int) -> Iterator[Item]:
    """Yields the items, none of which may be None, while a pool of one thread makes the next."""
    for future in ahead(thread, lambda _: next(items, None), count(), lead):
        item = future.result()
        if item is None:
            return
        yield item
