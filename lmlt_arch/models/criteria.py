"""`train.losses`: any registered loss, against the truth or against a teacher's output."""

import inspect
from typing import Any, NamedTuple

import torch
from basicsr.losses import build_loss
from basicsr.utils import get_root_logger
from torch import Tensor, nn

from lmlt_arch.config.option_file import Options
from lmlt_arch.engine.fast_path import accelerate
from lmlt_arch.training.check_losses import logged_names, loss_arguments, teacher_of


class Listed(NamedTuple):
    name: str
    criterion: Any
    teacher: str | None
    takes_target: bool

    def terms(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        """A loss may give several: a dict, or a pair as `PerceptualLoss` does."""
        result = self.criterion(output, target) if self.takes_target else self.criterion(output)
        if isinstance(result, dict):
            found = {f"{self.name}_{key}": value for key, value in result.items()}
        else:
            values = result if isinstance(result, tuple | list) else [result]
            found = {f"{self.name}_{i + 1}" if i else self.name: v for i, v in enumerate(values)}
        found = {name: value for name, value in found.items() if value is not None}
        if not found or not all(torch.is_tensor(v) and v.numel() == 1 for v in found.values()):
            raise ValueError(f"{self.name} must be a tensor of one number, such as a mean.")
        if output.requires_grad and not any(value.requires_grad for value in found.values()):
            raise ValueError(f"{self.name} has no gradient, so it would train nothing.")
        return {name: value.reshape(()) for name, value in found.items()}


def build_listed(train: Options, device: torch.device) -> tuple[Listed, ...]:
    listed = []
    for name, entry in zip(logged_names(train), train["losses"] or (), strict=True):
        criterion = build_loss(loss_arguments(entry))
        criterion = criterion.to(device) if isinstance(criterion, nn.Module) else criterion
        listed.append(Listed(name, criterion, entry["teacher"], _takes_target(criterion)))
    return tuple(listed)


def _takes_target(criterion: Any) -> bool:
    """`WeightedTVLoss` would take the truth for its weights."""
    parameters = inspect.signature(getattr(criterion, "forward", criterion)).parameters
    kinds = [
        p.kind for name, p in parameters.items() if name != "weight" and p.kind < p.KEYWORD_ONLY
    ]
    return len(kinds) > 1 or inspect.Parameter.VAR_POSITIONAL in kinds


def build_teachers(train: Options, device: torch.device) -> dict[str, nn.Module]:
    """Each runs once a step, however many losses name it."""
    entries = {entry["teacher"]: entry for entry in train["losses"] or () if entry["teacher"]}
    teachers: dict[str, nn.Module] = {}
    for name, entry in entries.items():
        teachers[name] = teacher = accelerate(teacher_of(entry).to(device), train["precision"])
        get_root_logger().info(f"The teacher {name} runs with {teacher.describe()}.")
    return teachers
