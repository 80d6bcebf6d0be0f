"""A run that fails: what the user is told, and the state that is saved first."""

import errno
import re
import traceback
from typing import Any

import torch

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.memory import explain_lack_of_memory
from lmlt_arch.models.base_model import BaseModel, Diverged
from lmlt_arch.training.job import OtherProcessFailed
from lmlt_arch.training.plan import Plan

USE_MICRO_BATCHES = "train.micro_batch_size splits each batch, and leaves the recipe as it is."
# gloo raises a plain RuntimeError for it.
_LOST_PEER = re.compile("Connection (closed|reset) by (remote )?peer|gloo/transport|Broken pipe")


def explain_failure(error: BaseException, is_train: bool) -> str | None:
    """Returns the cause in the user's terms, or None for a fault in code."""
    if isinstance(error, UserError):
        return str(error)
    cause = explain_lack_of_memory(error)
    if cause:
        return f"{cause} {USE_MICRO_BATCHES}" if is_train else cause
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"Cannot write {error.filename or 'the logs'}: {error.strerror}."
    is_lost = isinstance(error, torch.distributed.DistNetworkError) or _LOST_PEER.search(str(error))
    if is_lost and isinstance(error, RuntimeError) and torch.distributed.is_initialized():
        return "Another process of the job has ended."
    return None


class Rescue:
    """Saves the last finished iteration, unless the failure came in the middle of an update.

    Between updates every rank has the same weights, so the rank that fails saves them. The others
    may be waiting for it on their GPUs, unable to read their own.
    """

    def __init__(self, plan: Plan, model: BaseModel) -> None:
        self.plan = plan
        self.model = model
        self.finished = plan.start_iter  # it is 0 while the weights are being updated
        self.optimize = model.optimize_parameters
        model.optimize_parameters = self._optimize
        for optimizer in model.optimizers:
            optimizer.register_step_pre_hook(self._begin_update)

    def _optimize(self, current_iter: int) -> None:
        self.optimize(current_iter)
        self.finished = current_iter

    def _begin_update(self, *_: Any) -> None:
        self.finished = 0

    def save(self, error: Exception) -> str:
        """Returns a sentence on what there is to continue from, unless the error says that."""
        if isinstance(error, Diverged | OtherProcessFailed):
            return ""
        traceback.clear_frames(error.__traceback__)  # frees the memory of the failed step
        model = self.model
        iteration = self.finished
        failure = ""
        if iteration > model.saved_iter:
            try:
                model.saves_files = True
                model.update_learning_rate(iteration, self.plan.options.train.warmup_iter)
                model.save((iteration - 1) // self.plan.iterations_per_epoch, iteration)
            except Exception as second:
                if not (explain_failure(error, False) or "").startswith("Cannot write"):
                    cause = explain_failure(second, False) or first_line(second)
                    failure = f"Iteration {iteration:,} could not be saved: {cause}\n"
        saved = (
            f"The state of iteration {model.saved_iter:,} is saved. Continue with --auto_resume."
        )
        return failure + (saved if model.saved_iter else "No state was saved.")
