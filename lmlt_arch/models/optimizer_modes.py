"""Supports optimizers with `train()` and `eval()`, such as the schedule-free ones.

They take gradients at other weights than those that are to be scored and saved, and each of the
two methods moves the network's weights to its own point.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


def manage_modes(model: Any) -> None:
    """Puts a new model's optimizers in train mode, except while it validates or saves weights."""
    optimizers = _with_modes(model.optimizers)
    if not optimizers:
        return
    for optimizer in optimizers:
        optimizer.train()
    # The instance's methods are wrapped, since those of a subclass need not call ours.
    model.validation = _evaluation_weights(optimizers)(model.validation)
    model.save_network = _evaluation_weights(optimizers)(model.save_network)


def _with_modes(optimizers: list[Any]) -> list[Any]:
    return [each for each in optimizers if hasattr(each, "train") and hasattr(each, "eval")]


def training_weights(optimizers: list[Any]) -> list[Tensor]:
    """Returns the parameters that a change of mode moves."""
    groups = [group for each in _with_modes(optimizers) for group in each.param_groups]
    return [weight for group in groups for weight in group["params"]]


@contextmanager
def _evaluation_weights(optimizers: list[Any]) -> Iterator[None]:
    """Puts the optimizers in eval mode for a while. That leaves no trace in the run."""
    weights = training_weights(optimizers)
    before = [weight.detach().clone() for weight in weights]
    for optimizer in optimizers:
        optimizer.eval()
    try:
        yield
    finally:
        for optimizer in optimizers:
            optimizer.train()
        for weight, values in zip(weights, before, strict=True):  # `train()` has rounded them
            weight.detach().copy_(values)
