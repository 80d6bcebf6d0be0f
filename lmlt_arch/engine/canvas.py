"""Where an enlarged picture goes as it is computed, in the type that it will be stored in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Progress = Callable[[float], None]  # is told the share of the work that is done


@dataclass(frozen=True)
class Canvas:
    pixels: NDArray[Any]  # (H, W, 1 to 4): grey or RGB, and then alpha, which is left alone
    progress: Progress | None = None

    def paint(self, strips: Iterable[Tensor]) -> None:
        """The network's output, from the top. It is overwritten: a plane may be a gigabyte."""
        (height, _, channels), top = self.pixels.shape, 0
        for strip in strips:
            planes = strip.flatten(0, 1).float()
            if channels < 3:
                planes = planes.mean(0, keepdim=True)
            rows = self.pixels[top : top + strip.shape[2]]
            for channel, plane in enumerate(planes.clamp_(0, 1)):
                if rows.dtype.kind != "f":
                    plane.mul_(int(np.iinfo(rows.dtype).max)).round_()
                rows[..., channel] = plane.cpu().numpy()
            top += strip.shape[2]
            if self.progress:
                self.progress(top / height)
