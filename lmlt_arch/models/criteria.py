"""The entries of `train.losses`: any registered loss, against the ground truth or a teacher."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import Names
from lmlt_arch.config.components import build_loss
from lmlt_arch.config.schema import LOSS_KEYS, TrainOptions
from lmlt_arch.weights.input_range import InputRange
from lmlt_arch.weights.loading import Loaded, load_network


class Criterion(NamedTuple):
    name: str  # in the log
    loss: Any
    teacher: str | None = None  # whose output takes the place of the ground truth
    takes_target: bool = True

    def terms(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Returns its values by name. A loss may give several, in a dict or a tuple."""
        result = self.loss(output, target) if self.takes_target else self.loss(output)
        if isinstance(result, dict):
            found = {f"{self.name}_{key}": value for key, value in result.items()}
        elif self.name == "l_percep" and isinstance(result, tuple):
            found = {"l_percep": result[0], "l_style": result[1]}
        else:
            values = result if isinstance(result, tuple | list) else [result]
            found = {f"{self.name}_{i + 1}" if i else self.name: v for i, v in enumerate(values)}
        found = {name: value for name, value in found.items() if value is not None}
        if not found or not all(torch.is_tensor(v) and v.numel() == 1 for v in found.values()):
            raise ValueError(f"{self.name} must be a tensor of one number, such as a mean.")
        if output.requires_grad and not any(value.requires_grad for value in found.values()):
            raise ValueError(f"{self.name} has no gradient, so it would train nothing.")
        return {name: value.reshape(()) for name, value in found.items()}


def logged_names(train: TrainOptions) -> list[str]:
    """Returns a distinct name for each of `train.losses`. BasicSR's losses all start with l_."""
    names = Names()
    entries = train.losses or []
    for key, logged in LOSS_KEYS.items():
        if getattr(train, key):
            for name in logged:
                names.claim(name)
    given = [entry.name and f"l_{entry.name.removeprefix('l_')}" for entry in entries]
    for index, wanted in enumerate(given):
        if wanted and names.claim(wanted) != wanted:
            raise UserError(f"train.losses.{index}.name: another loss is logged as {wanted}.")
    return [
        name or names.claim(f"l_{entry.type.lower().removesuffix('loss').rstrip('_')}")
        for name, entry in zip(given, entries, strict=True)
    ]


def build_criteria(train: TrainOptions, device: torch.device) -> list[Criterion]:
    criteria = []
    for name, entry in zip(logged_names(train), train.losses or (), strict=True):
        loss = build_loss(entry)
        loss = loss.to(device) if isinstance(loss, nn.Module) else loss
        criteria.append(Criterion(name, loss, entry.teacher, _takes_target(loss)))
    return criteria


def undo_normalization(loss: Any, scaling: InputRange) -> None:
    """Gives images in 0 to 1 to a loss that declares `needs_unit_range`."""
    if scaling.normalizes and getattr(loss, "needs_unit_range", False):
        loss.register_forward_pre_hook(lambda _, images: tuple(map(scaling.denormalize, images)))


def _takes_target(loss: Any) -> bool:
    """A second argument named `weight`, as in `WeightedTVLoss`, is not a target."""
    parameters = inspect.signature(getattr(loss, "forward", loss)).parameters.values()
    kinds = [p.kind for p in parameters if p.name != "weight" and p.kind < p.KEYWORD_ONLY]
    return len(kinds) > 1 or inspect.Parameter.VAR_POSITIONAL in kinds


def load_teacher(source: str) -> Loaded:
    is_option_file = Path(source).suffix.lower() in (".yml", ".yaml")
    return load_network(None, source) if is_option_file else load_network(source)
