"""Records how a network's images were scaled in training, and does the same in inference."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor, nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.engine.forward_override import ForwardOverride
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.images.depth import FULL_RANGE

_KEY = "_lmlt_arch_input_range"


@dataclass(frozen=True)
class InputRange:
    mean: list[float] | None = None  # for each channel, or one for all
    std: list[float] | None = None
    white_level: int | None = None  # only where it was trained on more than 8 bits

    @classmethod
    def read(cls, source: Mapping[str, Any]) -> "InputRange":
        """Reads it from a data set's options, or from a checkpoint's `training` entry."""
        mean, std, white = (source.get(key) for key in ("mean", "std", "white_level"))
        is_level = white is None or (isinstance(white, int) and 0 < white <= FULL_RANGE)
        if not (_are_above(mean, -math.inf) and _are_above(std, 0) and is_level):
            raise UserError(f"mean {mean}, std {std} and white_level {white} are not all valid.")
        return cls(mean or None, std or None, white)

    def as_record(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value}

    @property
    def normalizes(self) -> bool:
        return bool(self.mean or self.std)

    def normalize(self, images: Tensor) -> Tensor:
        if not self.normalizes:
            return images
        mean, std = self.tensors(images)
        return (images - mean) / std

    def denormalize(self, images: Tensor) -> Tensor:
        if not self.normalizes:
            return images
        mean, std = self.tensors(images)
        return images * std + mean

    def tensors(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean and the std, each of shape (C, 1, 1) or (1, 1, 1)."""
        mean = like.new_tensor(self.mean or [0.0])
        std = like.new_tensor(self.std or [1.0])
        return mean.view(-1, 1, 1), std.view(-1, 1, 1)

    def check_channels(self, channels: int) -> None:
        if any(len(values) not in (1, channels) for values in (self.mean, self.std) if values):
            raise UserError(f"mean and std need one value, or one for each of {channels} channels.")

    def attach(self, network: nn.Module) -> nn.Module:
        """Makes the network, in place, take and return images in 0 to 1."""
        self.check_channels(geometry_of(network).channels)
        if self.as_record():
            vars(network)[_KEY] = self
        if self.normalizes:
            _Normalized(network).install()
        return network


def _are_above(values: object, lowest: float) -> bool:
    if not isinstance(values, list):
        return values is None
    return all(isinstance(value, int | float) and lowest < value < math.inf for value in values)


def input_range_of(network: nn.Module) -> InputRange:
    return vars(network).get(_KEY, InputRange())


class _Normalized(ForwardOverride):
    def __call__(self, x: Tensor) -> Tensor:
        scaling = input_range_of(self.network)
        return scaling.denormalize(self.own_forward(scaling.normalize(x)))
