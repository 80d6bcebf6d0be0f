"""A run that fails: what the user is told, and the state that is saved first."""

import errno
import json
import re
import traceback
from contextlib import suppress
from typing import Any

import torch

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.memory import is_out_of_memory
from lmlt_arch.models.base_model import Diverged, SafeModel
from lmlt_arch.training.job import OtherProcessFailed
from lmlt_arch.training.plan import Plan

SMALLER_PARTS = (
    "train.micro_batch_size splits each batch into parts, and leaves the recipe as it is."
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOST_PEER = re.compile("Connection (closed|reset) by (remote )?peer|gloo/transport|Broken pipe")


def explained(error: BaseException, training: bool) -> str | None:
    """In the user's terms. None for a fault in code, which needs its traceback."""
    advice = f" {SMALLER_PARTS}" * training
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return f"The GPU ran out of memory.{advice}"
    if is_out_of_memory(error):
        return f"The machine ran out of memory.{advice}"
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return f"Cannot write {error.filename or 'the logs'}: {error.strerror}."
    if isinstance(error, RuntimeError) and torch.distributed.is_initialized():
        lost = isinstance(error, torch.distributed.DistNetworkError) or _LOST_PEER.search(
            str(error)
        )
        return "Another process of the job has ended." if lost else None
    return None


def share_best(plan: Plan, model: SafeModel) -> None:
    """Only the first rank validates, but any may have to save."""
    if plan.opt["rank"] == 0 and plan.opt["dist"]:
        plan.job.share("best", json.dumps(getattr(model, "best_metric_results", {}), default=float))


class Rescue:
    """Knows whether the model stands between two updates.

    Every rank has the same weights then, so the one that fails saves them. The others may be
    waiting for it on their GPUs, unable to read their own.
    """

    def __init__(self, plan: Plan, model: SafeModel) -> None:
        self.plan, self.model = plan, model
        self.whole_at: int | None = plan.steps_taken
        self.optimize, model.optimize_parameters = model.optimize_parameters, self._step
        for optimizer in model.optimizers:
            optimizer.register_step_pre_hook(self._note_update)

    def _step(self, current_iter: int) -> None:
        self.optimize(current_iter)
        self.whole_at = current_iter

    def _note_update(self, *_: Any) -> None:
        self.whole_at = None

    def save(self, error: Exception) -> str:
        """A sentence on what there is to continue from, or none where the error has its own."""
        if isinstance(error, Diverged | OtherProcessFailed):
            return ""
        traceback.clear_frames(error.__traceback__)  # frees the step's memory
        model, step = self.model, self.whole_at
        if step is not None and step > model.saved_iter:
            try:
                self._write(step)
            except Exception as second:
                cause = explained(second, training=False) or first_line(second)
                if not (explained(error, False) or "").startswith("Cannot write"):
                    return f"Step {step:,} could not be saved: {cause}\n{self._kept()}"
        return self._kept()

    def _write(self, step: int) -> None:
        model, opt = self.model, self.plan.opt
        if opt["rank"]:
            with suppress(RuntimeError):  # the store has ended
                if best := self.plan.job.shared("best"):
                    model.best_metric_results = json.loads(best)
        model.writes = True
        model.update_learning_rate(step, opt["train"]["warmup_iter"])
        model.save((step - 1) // self.plan.steps_per_epoch, step)

    def _kept(self) -> str:
        if step := self.model.saved_iter:
            return f"The state of step {step:,} is saved. Continue with --auto_resume."
        return "No state was saved."
