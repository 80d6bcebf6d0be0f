"""The array into which an upscaled image is written as it is computed, in its final type."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmlt_arch.common.errors import UserError
from lmlt_arch.engine.devices import is_finite

Progress = Callable[[float], None]  # is told the share of the work that is done
_BAND_PIXELS = 1 << 22  # that are converted at once: a whole plane may be a gigabyte


class NotFinite(UserError):
    def __init__(self) -> None:
        super().__init__("The network's result is not finite.")


@dataclass
class Canvas:
    pixels: NDArray[Any]  # (H, W, 1 to 4): grey or RGB, and then alpha, which is left alone
    progress: Progress | None = None

    @property
    def is_grey(self) -> bool:
        return self.pixels.shape[2] < 3

    def write(self, strips: Iterable[Tensor]) -> None:
        """Rounds the network's output into the array, from the top. It may overwrite the strips."""
        height, width, _ = self.pixels.shape
        top = 0
        for strip in strips:
            for band in strip.flatten(0, 1).split(max(_BAND_PIXELS // width, 1), dim=1):
                band = band.float().mean(0, keepdim=True) if self.is_grey else band.float()
                self._check(band)  # clamping and rounding would hide a NaN
                band.clamp_(0, 1)
                if self.pixels.dtype.kind != "f":
                    band.mul_(int(np.iinfo(self.pixels.dtype).max)).round_()
                self._store(band, slice(top, top + band.shape[1]))
                top += band.shape[1]
            if self.progress:
                self.progress(top / height)

    def _check(self, planes: Tensor) -> None:
        if not is_finite(planes):
            raise NotFinite

    def _store(self, planes: Tensor, where: slice) -> None:
        rows = self.pixels[where, :, : len(planes)]
        if planes.is_cpu:
            for channel, plane in enumerate(planes):  # NumPy is slow along an axis of three
                rows[..., channel] = plane.numpy()
        else:  # a GPU interleaves the channels, and sends a quarter of the bytes for 8 bits
            dtype = torch.uint8 if rows.dtype == np.uint8 else planes.dtype
            rows[...] = planes.to(dtype).permute(1, 2, 0).contiguous().cpu().numpy()
