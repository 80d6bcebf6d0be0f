"""Finds, checks and builds the optimizer and the learning-rate scheduler of an option file."""

import inspect
from functools import partial
from typing import Any

import torch
from basicsr.models import lr_scheduler as upstream
from torch import nn, optim
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau, SequentialLR

from lmlt_arch.common.errors import UserError, as_user_error, suggestion
from lmlt_arch.common.registry import registered_in
from lmlt_arch.config.components import NotRegistered, checked_arguments
from lmlt_arch.config.schema import Component, Options
from lmlt_arch.config.user_classes import find_by_name, user_subclasses


def _subclasses(module: Any, base: type) -> dict[str, Any]:
    classes = {k: v for k, v in vars(module).items() if isinstance(v, type) and k[0] != "_"}
    return {name: kind for name, kind in classes.items() if issubclass(kind, base) and kind != base}


_BUILT_IN = {
    optim.Optimizer: _subclasses(optim, optim.Optimizer) | registered_in("lmlt_arch.optimizers"),
    LRScheduler: _subclasses(optim.lr_scheduler, LRScheduler)
    | _subclasses(upstream, LRScheduler)
    | {"MultiStepLR": upstream.MultiStepRestartLR},  # as in BasicSR
}
_COMMAS = "A comma separates two numbers: write 100000, not 100,000."


def _choices(base: type) -> dict[str, Any]:
    """BasicSR has no registry for these, so the user's are found by their base class."""
    return _BUILT_IN[base] | user_subclasses(base)


def _look_up(base: type, name: str, where: str) -> Any:
    found = find_by_name(name, f"{where}.type", partial(_choices, base))
    if found is None:
        raise NotRegistered(
            f"{where}.type: there is no {name}. {suggestion(name, sorted(_choices(base)))}\n"
            f"Your own subclass of torch's {base.__name__} goes into custom/, or after --import."
        )
    return found


def optimizer_class(name: str, where: str = "train.optim_g") -> Any:
    return _look_up(optim.Optimizer, name, where)


def scheduler_class(name: str, where: str = "train.scheduler") -> Any:
    return _look_up(LRScheduler, name, where)


def build_scheduler(
    optimizer: optim.Optimizer, section: Component, options: Options, where: str = "train.scheduler"
) -> Any:
    kind = scheduler_class(section.type, where)
    arguments = checked_arguments(kind, section, where, "optimizer")
    if issubclass(kind, ReduceLROnPlateau):
        arguments["mode"] = _plateau_mode(options, arguments.get("mode"), where)
    with as_user_error(where):
        if issubclass(kind, SequentialLR | ChainedScheduler):
            arguments["schedulers"] = [
                build_scheduler(
                    optimizer, Component(**part), options, f"{where}.schedulers.{index}"
                )
                for index, part in enumerate(arguments["schedulers"])
            ]
        return kind(optimizer=optimizer, **arguments)


def follows_validation(options: Options) -> bool:
    """Whether the learning rate depends on the validation scores."""
    kind = _choices(LRScheduler).get(options.train.scheduler.type)
    return bool(kind and issubclass(kind, ReduceLROnPlateau))


def _plateau_mode(options: Options, stated: str | None, where: str) -> str:
    """Torch's default is "min", which would take a rising PSNR for a plateau."""
    if not (options.scored_sets and options.val.metrics):
        raise UserError(f"{where}: it follows a score, so it needs a validation set and a metric.")
    metric = options.best_criterion[1]
    mode = "max" if options.val.metrics[metric].better == "higher" else "min"
    if stated not in (None, mode):
        raise UserError(f"{where}.mode: it follows {metric}, so this must be {mode}.")
    return mode


def check_optimizer(section: Component) -> None:
    kind = optimizer_class(section.type)
    first = next(iter(inspect.signature(kind).parameters), "")  # it takes the parameters
    arguments = checked_arguments(kind, section, "train.optim_g", "params", first)
    lr = arguments.get("lr")
    if not (isinstance(lr, int | float) and lr > 0):
        raise UserError("train.optim_g.lr: a learning rate above zero is required.")
    with as_user_error("train.optim_g"):
        kind([nn.Parameter(torch.zeros(2, 2))], **arguments)


def check_scheduler(options: Options, notes: list[str]) -> None:
    """Refuses a schedule that would run, but not as it was meant."""
    train = options.train
    where = "train.scheduler"
    kind = scheduler_class(train.scheduler.type)
    arguments = checked_arguments(kind, train.scheduler, where, "optimizer")
    milestones = arguments.get("milestones", [])
    if min(arguments.get("periods", [1]), default=0) < 1:
        raise UserError(f"{where}.periods: each must be at least 1. {_COMMAS}")
    if min(milestones, default=1) < 1:
        raise UserError(f"{where}.milestones: {milestones} has a value below 1. {_COMMAS}")
    if milestones != sorted(milestones):
        notes.append(f"{where}.milestones: {milestones} does not rise. {_COMMAS}")
    if arguments.get("gamma", 1) <= 0:
        raise UserError(f"{where}.gamma: it scales the learning rate, so it must be above 0.")

    total = train.total_iter
    scheduled = train.scheduled_iterations
    length = f"{where}.periods" if "periods" in arguments else f"the steps of {where}"
    mismatch = f"train.total_iter is {total:,}, but {length} end at {scheduled:,}"
    if 0 < scheduled < total:
        raise UserError(f"{mismatch}.")
    if total < scheduled:
        notes.append(f"{mismatch}: the run ends before its learning rate has fallen.")
