"""Runs work in threads ahead of its consumer, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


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
