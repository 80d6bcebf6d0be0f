"""All that happens between two iterations: progress, stop signals, and fetching the next batch."""

import os
import signal
import time
from contextlib import ExitStack
from typing import Any

import torch
from basicsr.utils import get_root_logger
from torch import distributed
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from lmlt_arch.common.signals import handling, stop_signals
from lmlt_arch.data.degraded_dataset import DegradedDataset
from lmlt_arch.data.mixed_dataset import parts_of
from lmlt_arch.data.paired_dataset import PairedDataset
from lmlt_arch.models.base_model import BaseModel
from lmlt_arch.training.job import Stopped
from lmlt_arch.training.loader import training_batches
from lmlt_arch.training.plan import Plan
from lmlt_arch.training.sampler import seed_iteration

WAITING_SHARE = 0.2  # of the time, from which waiting for data gets a warning
# Seconds of waiting before that share is looked at.
FIRST_WAIT = 1.0
LATER_WAIT = 600.0


class Epoch:
    """Stands in for BasicSR's sampler, to learn which epoch its loop is counting."""

    number = 0

    def set_epoch(self, number: int) -> None:
        self.number = number


class BetweenIterations:
    """Gives exactly `total_iter` batches, and saves a state when it stops."""

    def __init__(self, epoch: Epoch, plan: Plan, model: BaseModel, cleanup: ExitStack) -> None:
        self.plan = plan
        self.model = model
        self.epoch = epoch
        self.done = plan.start_iter
        self.total = plan.options.train.total_iter
        self.signal = 0  # that this process has received
        self.exchange: tuple[torch.Tensor, Any] | None = None
        for number in stop_signals():
            cleanup.enter_context(handling(number, lambda n, _: setattr(self, "signal", n)))
        batches = training_batches(plan, range(self.done, self.total), model.device)
        self.batches = cleanup.enter_context(batches)
        self.since = time.perf_counter()
        self.waited = 0.0
        self.patience = FIRST_WAIT
        hidden = True if plan.rank else None  # with None, tqdm shows it only on a terminal
        bar = tqdm(total=self.total, initial=self.done, disable=hidden, dynamic_ncols=True)
        self.bar = cleanup.enter_context(bar)
        if not bar.disable:
            cleanup.enter_context(logging_redirect_tqdm([get_root_logger()]))

    def next_batch(self) -> Any:
        """Returns None at the end of an epoch and of the run, as BasicSR's loop expects."""
        if self.done > self.plan.start_iter:
            self._report_progress()
        self._share_scores()
        if self.done == self.total:
            self._save()
            return None
        number = self._stop_signal()
        if number:
            self._save()
            get_root_logger().warning(
                f"Stopped by {signal.Signals(number).name} after iteration {self.done:,}. "
                "Continue with --auto_resume."
            )
            raise Stopped(128 + number)
        if self.done >= (self.epoch.number + 1) * self.plan.iterations_per_epoch:
            return None
        # Waiting costs nothing while the GPU is still busy. Asking that does not synchronize.
        queued = self._record_event()
        start = time.perf_counter()
        batch = next(self.batches)
        if queued is None or queued.query():
            self.waited += time.perf_counter() - start
        self.done += 1
        seed_iteration(self.plan, self.done)
        return batch

    def _record_event(self) -> Any:
        return torch.cuda.current_stream().record_event() if self.plan.num_gpu else None

    def _stop_signal(self) -> int:
        """Returns the signal for which all processes stop now, or 0.

        They read the result of their exchange one iteration later, so that no GPU runs idle.
        """
        if not self.plan.is_distributed:
            return self.signal
        number = torch.full((), self.signal, device=self.model.device)
        distributed.all_reduce(number, distributed.ReduceOp.MAX)
        earlier = self.exchange
        self.exchange = number.to("cpu", non_blocking=True), self._record_event()
        if earlier and earlier[1]:
            earlier[1].synchronize()
        return int(earlier[0].numpy()) if earlier else 0

    def _share_scores(self) -> None:
        """Only the first process validates, but schedulers and training states need its scores."""
        frequency = self.plan.options.val.val_freq
        if self.plan.is_distributed and frequency and self.done % frequency == 0:
            shared = [getattr(self.model, "best_metric_results", {}), self.model.validation_scores]
            distributed.broadcast_object_list(shared)
            self.model.best_metric_results, self.model.validation_scores = shared

    def _save(self) -> None:
        if self.done > self.model.saved_iter:
            get_root_logger().info("Saving models and training states.")
            self.model.save(self.epoch.number, self.done)

    def _report_progress(self) -> None:
        is_logged = self.done % self.plan.options.logger.print_freq == 0 or self.done == self.total
        if not self.bar.disable:
            if is_logged:  # only then, since reading a loss waits for the GPU
                self.bar.set_postfix(dict(self.model.get_current_log()), refresh=False)
            self.bar.update(self.done - self.bar.n)
        if is_logged and self.waited >= self.patience:
            elapsed = time.perf_counter() - self.since
            if self.waited > WAITING_SHARE * elapsed:
                get_root_logger().warning(
                    f"The run was waiting for data for {self.waited / elapsed:.0%} of the last "
                    f"{elapsed:,.0f} s. {loading_advice(self.plan)}"
                )
                self.patience = LATER_WAIT
            self.since = time.perf_counter()
            self.waited = 0.0


def loading_advice(plan: Plan) -> str:
    """Returns a sentence on how this run could load its data faster."""
    section = plan.options.datasets["train"].parts[0]
    dataset = parts_of(plan.datasets["train"])[0]
    more = f"raise datasets.train.num_worker_per_gpu from {section.num_worker_per_gpu}"
    if section.num_worker_per_gpu >= (os.cpu_count() or 1):
        more = "give the job more cores"
    if isinstance(dataset, DegradedDataset) and not dataset.is_raw:
        return f"To save decoding, run `basicsr prepare PHOTOS --out DIR --lmdb`, or {more}."
    if not isinstance(dataset, PairedDataset):
        return f"To load faster, {more}."
    if dataset.is_raw:
        return f"Put the LMDBs on a local SSD, leave memory free to cache them, or {more}."
    return (
        f"Each patch decodes two images. Either {more}, or, better, make uncompressed LMDBs: "
        "`basicsr prepare PHOTOS --out DIR --lmdb`, or from these pairs, "
        f"`basicsr prepare {section.dataroot_gt} --inputs {section.dataroot_lq} --out DIR`."
    )
