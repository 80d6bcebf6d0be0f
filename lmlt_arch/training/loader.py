"""The training loader, and taking batches from it."""

import copy
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from basicsr.data import build_dataloader

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.signals import handling
from lmlt_arch.data.base_dataset import BaseDataset
from lmlt_arch.training.batches import Upload, gather
from lmlt_arch.training.plan import Plan
from lmlt_arch.training.sampler import IterationSampler, Seeded, start_worker


def sampler_for(plan: Plan, steps: range) -> IterationSampler:
    opt, draws = plan.opt, len(plan.datasets["train"])
    return IterationSampler(
        draws, plan.batch, opt["rank"], opt["world_size"], opt["manual_seed"], steps
    )


def training_loader(plan: Plan, sampler: IterationSampler, **changes: Any) -> Any:
    opt, dataset = plan.opt, plan.datasets["train"]
    section = opt["datasets"]["train"] | changes
    plain_rgb = not any(section[key] for key in ("color", "mean", "std"))
    as_integers = isinstance(dataset, BaseDataset) and plain_rgb
    if isinstance(dataset, BaseDataset):
        dataset = copy.copy(dataset)
        dataset.as_integers, dataset.with_clean = as_integers, bool(opt["train"]["teacher_input"])
    loader = build_dataloader(Seeded(dataset), section, opt["num_gpu"], opt["dist"], sampler)
    loader.worker_init_fn, loader.collate_fn = (
        start_worker,
        partial(gather, as_integers=as_integers),
    )
    return loader


@contextmanager
def batches_from(loader: Any, device: torch.device) -> Iterator["Batches"]:
    with ExitStack() as stack:
        iterator = iter(loader)
        if loader.num_workers:
            if hasattr(signal, "SIGCHLD"):  # torch's handler would raise in the midst of an update
                stack.enter_context(handling(signal.SIGCHLD, signal.SIG_DFL))
            stack.callback(_end_workers, iterator)
        yield Batches(iterator, device)


def _end_workers(iterator: Any) -> None:
    """A dead one may hold a lock that the rest wait for, and they ignore torch's SIGTERM."""
    if any(worker.exitcode for worker in iterator._workers):
        for worker in iterator._workers:
            worker.kill()
    iterator._shutdown_workers()


class Batches:
    """One batch ahead. An error is raised at the turn of the batch that it spoiled."""

    def __init__(self, iterator: Any, device: torch.device) -> None:
        self.iterator, self.upload = iterator, Upload(device)
        self.ahead = self._fetch()

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        if isinstance(self.ahead, Exception):
            raise self.ahead
        batch, self.ahead = self.upload.finish(self.ahead), None
        self.ahead = self._fetch()
        return batch

    def _fetch(self) -> Any:
        try:
            batch = next(self.iterator)
        except StopIteration as end:
            return end
        except Exception as error:
            return self._dead_worker() or error
        if isinstance(batch, UserError):
            return batch
        return self.upload.start(batch)

    def _dead_worker(self) -> UserError | None:
        for worker in getattr(self.iterator, "_workers", ()):
            worker.join(0.05)  # its files close a moment before it is seen to have ended
            if status := worker.exitcode:
                how = (
                    f"of {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
                )
                advice = (
                    " The system does that when memory runs out: lower "
                    "datasets.train.num_worker_per_gpu, or give the job more."
                )
                return UserError(f"A loader worker died {how}.{advice * (status == -9)}")
        return None
