"""Builds the training loader, and takes batches from it."""

import multiprocessing
import signal
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
from basicsr.data import build_dataloader

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.signals import STOP_SIGNALS, handling
from lmlt_arch.data.mixed_dataset import is_ours, with_form
from lmlt_arch.images.opencv import cv2
from lmlt_arch.training.batches import Upload, collate_samples
from lmlt_arch.training.plan import Plan
from lmlt_arch.training.sampler import IterationSampler, SeededDataset


@contextmanager
def training_batches(
    plan: Plan, iterations: range, device: torch.device, **changes: Any
) -> Iterator[Iterator[Any]]:
    """Yields the batches of these iterations, counted from 0, whichever stages they are in.

    `changes` override keys of the training set's section.
    """

    def batches() -> Generator[Any, None, None]:
        drawn = 0  # the samples of the stages so far
        is_first = True
        for span, stage in plan.stages():
            total_batch = stage.batch * plan.world_size
            wanted = range(max(span.start, iterations.start), min(span.stop, iterations.stop))
            if wanted:
                sampler = IterationSampler(
                    images=len(stage.datasets["train"]),
                    batch=stage.batch,
                    rank=plan.rank,
                    world_size=plan.world_size,
                    seed=plan.seed,
                    iterations=wanted,
                    offset=drawn - span.start * total_batch,
                )
                with batches_from(_loader(stage, sampler, changes), device) as of_stage:
                    if is_first:
                        is_first = False
                        yield None
                    yield from of_stage
            drawn += len(span) * total_batch

    with closing(batches()) as generator:
        next(generator, None)  # starts the first workers now, before anything is timed
        yield generator


def _loader(plan: Plan, sampler: IterationSampler, changes: dict[str, Any]) -> Any:
    dataset = plan.datasets["train"]
    section = plan.options.datasets["train"]
    is_plain_rgb = not (section.color or section.mean or section.std)
    as_integers = is_ours(dataset) and is_plain_rgb
    if is_ours(dataset):
        dataset = with_form(dataset, as_integers, bool(plan.options.train.teacher_input))
    opt = plan.for_basicsr()["datasets"]["train"] | changes
    loader = build_dataloader(
        SeededDataset(dataset), opt, plan.num_gpu, plan.is_distributed, sampler
    )
    loader.worker_init_fn = _start_worker
    loader.collate_fn = partial(collate_samples, as_integers=as_integers)
    return loader


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)  # the other cores have workers of their own
    for number in STOP_SIGNALS:  # they reach every process, and the main one decides when to stop
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def batches_from(loader: Any, device: torch.device) -> Iterator[Iterator[Any]]:
    """Yields the loader's batches on the device, and ends its workers afterwards."""
    others = set(multiprocessing.active_children())
    iterator = iter(loader)
    workers = set(multiprocessing.active_children()) - others
    with ExitStack() as stack:
        if workers and hasattr(signal, "SIGCHLD"):  # torch's handler would raise during an update
            stack.enter_context(handling(signal.SIGCHLD, signal.SIG_DFL))
        try:
            with closing(_one_ahead(iterator, workers, Upload(device))) as batches:
                yield batches
        finally:
            # Dropping the iterator ends them, but a dead one may hold a lock that the rest need.
            if not any(worker.exitcode for worker in workers):
                del iterator
            for worker in workers:
                worker.kill()
                worker.join()


def _one_ahead(iterator: Iterator[Any], workers: set[Any], upload: Upload) -> Any:
    """Copies each batch during the iteration before it. An error waits for its batch's turn."""

    def fetch() -> Any:
        try:
            batch = next(iterator, None)
        except Exception as error:
            return _dead_worker(workers) or error
        return upload.start(batch)

    ahead = fetch()
    while ahead is not None:
        if isinstance(ahead, Exception):
            raise ahead
        batch = upload.finish(ahead)
        ahead = None  # frees it before the next one comes
        ahead = fetch()
        yield batch


def _dead_worker(workers: set[Any]) -> UserError | None:
    for worker in workers:
        worker.join(0.05)  # its files close a moment before it is seen to have ended
        if worker.exitcode == -9:
            return UserError(
                "A loader worker died of SIGKILL. The system does that when memory runs out: lower "
                "datasets.train.num_worker_per_gpu, or give the job more memory."
            )
        status = worker.exitcode
        if status:
            how = f"of {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            return UserError(f"A loader worker died {how}.")
    return None
