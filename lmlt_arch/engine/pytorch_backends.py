"""The back ends on PyTorch's channels-last operators, for any device."""

import functools
import sys
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from lmlt_arch.engine.backend import MAX_GPU_PIXELS, StripBackend
from lmlt_arch.engine.cpu import native
from lmlt_arch.engine.devices import arithmetic
from lmlt_arch.engine.gpu import graphs
from lmlt_arch.engine.memory import USABLE_SHARE, free_bytes
from lmlt_arch.engine.replacements import float32_ends, shallow_copy_with
from lmlt_arch.engine.structure import Unmodified
from lmlt_arch.families.family import Striping

CPU_PIXELS = 1 << 14  # of a strip, so that it stays in the cache


def bytes_per_pixel(found: Unmodified) -> int:
    """Returns an upper bound of the memory that the strips take, for each pixel of one strip."""
    blocks = len(found.family.blocks(found.network))
    feature_maps = 3 * blocks + 24  # each block holds three, and the one that is running more
    return feature_maps * found.options["dim"] * 4


class Strips(StripBackend):
    name = "the PyTorch path in strips"
    probe_shape = (1, 75, 53)

    @staticmethod
    def covers(found: Unmodified) -> bool:
        striping = found.family.striping
        return striping is not None and striping.covers(found.network)

    @staticmethod
    def takes(found: Unmodified, images: Tensor | None, first_call: bool, max_pixels: int) -> bool:
        """On CUDA, strips would only add launches to an input that is small enough for a graph."""
        if found.device.type != "cuda":
            return True
        largest_whole = min(graphs.MAX_PIXELS, max_pixels)
        return images is not None and found.padded_pixels(images) > largest_whole

    @functools.cached_property
    def strip_pixels(self) -> int:
        pixels = self.max_pixels // 2  # several strips are held at once
        if self.found.device.type == "cpu":
            return min(pixels, CPU_PIXELS)
        if self.found.device.type == "cuda":
            usable = USABLE_SHARE * free_bytes(self.found.device)
            return min(pixels, int(usable / bytes_per_pixel(self.found)))
        return pixels

    def strips(self, images: Tensor) -> Iterator[Tensor]:
        n, _, _, w = images.shape
        return self._of_rows(images, self.strip_pixels // (n * w))

    def run_probe(self, images: Tensor) -> Tensor:
        """Takes the thinnest strips, since an edit to a layer may show only as seams."""
        with arithmetic(images.device, self.precision):
            return torch.cat([*self._of_rows(images, 1)], dim=2)

    def _of_rows(self, images: Tensor, rows: int) -> Iterator[Tensor]:
        return cast(Striping, self.found.family.striping).run(self.found.network, images, rows)

    def describe(self) -> str:
        if self.found.device.type != "cpu" or native.runnable():
            return super().describe()
        windows = "MinGW-w64's g++ on the PATH (Visual C++ cannot build it)"
        compiler = windows if sys.platform == "win32" else "a C++ compiler"
        return f"{super().describe()}; install again, with {compiler}, for the faster fused kernel"


class WholeImage(StripBackend):
    """Runs the family's own forward, at the precision that was asked for."""

    name = "the PyTorch path"
    restates_code = False
    probe_shape = (1, 43, 53)

    def __init__(self, found: Unmodified, precision: str, max_pixels: int = MAX_GPU_PIXELS) -> None:
        super().__init__(found, precision, max_pixels)
        ends = float32_ends(found.family, found.network)
        self.network = shallow_copy_with(found.network, ends)

    @staticmethod
    def covers(found: Unmodified) -> bool:
        return True

    def has_room_for(self, images: Tensor) -> bool:
        return self.found.padded_pixels(images) <= graphs.MAX_PIXELS

    def strips(self, images: Tensor) -> Iterator[Tensor]:
        yield self.found.family.network.forward(self.network, images)
