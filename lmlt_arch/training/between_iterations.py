"""What happens between two steps. BasicSR's loop asks its prefetcher for a batch there."""

import logging
import signal
from contextlib import ExitStack
from typing import Any

from basicsr.utils import get_root_logger
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from lmlt_arch.common.signals import handling, stop_signals
from lmlt_arch.models.base_model import SafeModel
from lmlt_arch.training.failures import share_best
from lmlt_arch.training.job import Stopped
from lmlt_arch.training.loader import batches_from
from lmlt_arch.training.plan import Plan
from lmlt_arch.training.sampler import seed_step
from lmlt_arch.training.waiting import Waiting


class Feed:
    """One loader for the whole run, exactly `total_iter` batches, and a state when it stops."""

    def __init__(self, loader: Any, plan: Plan, model: SafeModel, cleanup: ExitStack) -> None:
        self.plan, self.model, self.sampler = plan, model, loader.sampler
        self.step, self.total = plan.steps_taken, plan.opt["train"]["total_iter"]
        self.signal = 0
        for number in stop_signals():
            cleanup.enter_context(handling(number, self._note_signal))
        self.batches = cleanup.enter_context(batches_from(loader, model.device))
        self.waiting = Waiting(plan, model.device)
        hidden = True if plan.opt["rank"] else None  # None: unless on a terminal
        bar = tqdm(
            total=self.total, initial=self.step, unit="step", disable=hidden, dynamic_ncols=True
        )
        self.bar = cleanup.enter_context(bar)
        if not bar.disable:
            cleanup.enter_context(logging_redirect_tqdm([logging.getLogger("basicsr")]))

    def _note_signal(self, number: int, _: Any) -> None:
        self.signal = number

    def reset(self) -> None:
        """An epoch starts. The loader just goes on."""

    def next(self) -> Any:
        self._report()
        if self.step == self.total:
            self._save()
            return None
        if number := self.plan.job.stop_signal(self.step, self.signal):
            self._save()
            get_root_logger().warning(
                f"Stopped by {signal.Signals(number).name} after step {self.step:,}. "
                "Continue with --auto_resume."
            )
            raise Stopped(128 + number)
        if self.step >= (self.sampler.epoch + 1) * self.plan.steps_per_epoch:
            return None
        with self.waiting.timed():
            batch = next(self.batches)
        self.step += 1
        seed_step(self.plan.opt, self.step)
        return batch

    def _report(self) -> None:
        opt = self.plan.opt
        if self.step == self.plan.steps_taken:
            return
        if self.step % opt["logger"]["print_freq"] == 0 or self.step == self.total:
            self.waiting.report()
            if not self.bar.disable:  # only here: reading a loss waits for the GPU
                self.bar.set_postfix(dict(self.model.get_current_log()), refresh=False)
        if not self.bar.disable:
            self.bar.update(self.step - self.bar.n)
        if opt["val"] and self.step % opt["val"]["val_freq"] == 0:
            share_best(self.plan, self.model)

    def _save(self) -> None:
        if self.step > self.model.saved_iter:
            get_root_logger().info("Saving models and training states.")
            self.model.save(self.sampler.epoch, self.step)
