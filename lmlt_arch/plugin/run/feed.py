"""What happens between two steps. BasicSR's loop asks its prefetcher for a batch there."""

import logging
import signal
from contextlib import ExitStack
from typing import Any

from basicsr.utils import get_root_logger, set_random_seed
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.signals import handling
from lmlt_arch.plugin.preflight import launch
from lmlt_arch.plugin.preflight.plan import Plan
from lmlt_arch.plugin.run.base_model import SafeModel
from lmlt_arch.plugin.run.sampling import seed_for


class Feed:
    """One loader for the whole run, exactly `total_iter` batches, and a state at every way out."""

    def __init__(self, loader: Any, plan: Plan, model: SafeModel, cleanup: ExitStack) -> None:
        self.plan, self.model, self.sampler = plan, model, loader.sampler
        self.step, self.total = plan.steps_taken, plan.opt["train"]["total_iter"]
        self.signal = 0
        for number in (signal.SIGINT, signal.SIGTERM):
            cleanup.enter_context(handling(number, self._note_signal))
        self.batches = iter(loader)
        if loader.num_workers:  # they ignore signals, so nothing else would end them
            cleanup.callback(self.batches._shutdown_workers)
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
        self._show_progress()
        if self.step == self.total:
            self._save()
            return None
        if number := launch.highest(self.signal):
            self._save()
            launch.highest(0)  # a launcher ends the job when any rank exits
            get_root_logger().warning(
                f"Stopped by {signal.Signals(number).name} after step {self.step:,}. "
                "Continue with --auto_resume."
            )
            raise SystemExit(128 + number)
        if self.step >= (self.sampler.epoch + 1) * self.plan.steps_per_epoch:
            return None
        batch = next(self.batches)
        if isinstance(batch, UserError):
            self._save()
            raise UserError(f"{batch}\nMend or remove it, and continue with --auto_resume.")
        self.step += 1
        set_random_seed(seed_for(self.plan.opt["manual_seed"], 2, self.step, self.plan.opt["rank"]))
        return batch

    def _show_progress(self) -> None:
        if not self.bar.disable and self.step > self.bar.n:
            self.bar.set_postfix(self.model.get_current_log(), refresh=False)
            self.bar.update(self.step - self.bar.n)

    def _save(self) -> None:
        if self.step > self.model.saved_iter:
            get_root_logger().info("Saving models and training states.")
            self.model.save(self.sampler.epoch, self.step)
