"""The back ends on PyTorch's operators, for any device."""

import sys
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from lmlt_arch.engine.backend import in_precision
from lmlt_arch.engine.canvas import Canvas
from lmlt_arch.engine.cpu import native
from lmlt_arch.engine.devices import arithmetic
from lmlt_arch.engine.stand_ins import twin_with, unrounded_ends
from lmlt_arch.engine.stock import Stock
from lmlt_arch.families.family import Striping, scale_of
from lmlt_arch.families.striping import joined

# Pixels per strip: what stays in a CPU's cache, and what keeps a GPU busy.
CPU_PIXELS, GPU_PIXELS = 1 << 14, 1 << 20


class Strips:
    def covers(self, stock: Stock) -> bool:
        striping = stock.family.striping
        return striping is not None and striping.covers(stock.network)

    def run(self, stock: Stock, images: Tensor, precision: str) -> Tensor:
        with torch.no_grad(), arithmetic(images.device, precision):
            return joined(self._strips(stock, images), images, scale_of(stock.network))

    def paint(self, stock: Stock, images: Tensor, precision: str, canvas: Canvas) -> None:
        with torch.no_grad(), arithmetic(images.device, precision):
            canvas.paint(self._strips(stock, images))

    def _strips(self, stock: Stock, images: Tensor) -> Iterator[Tensor]:
        n, _, _, w = images.shape
        rows = (CPU_PIXELS if images.is_cpu else GPU_PIXELS) // (n * w)
        return cast(Striping, stock.family.striping).run(stock.network, images, rows)

    def describe(self, stock: Stock, precision: str) -> str:
        unbuilt = stock.device.type == "cpu" and not native.runnable()
        windows = "MinGW-w64's g++ on the PATH (Visual C++ cannot build it)"
        compiler = windows if sys.platform == "win32" else "a C++ compiler"
        note = f"; install again, with {compiler}, for the faster fused kernel" * unbuilt
        return _described(stock, precision) + note


class WholeImage:
    """The last resort: the family's own forward, at the precision that was asked for."""

    def covers(self, stock: Stock) -> bool:
        return True

    def run(self, stock: Stock, images: Tensor, precision: str) -> Tensor:
        network = twin_with(stock.network, unrounded_ends(stock.family, stock.network))
        with torch.no_grad(), arithmetic(images.device, precision):
            return stock.family.network.forward(network, images).to(images.dtype)

    def paint(self, stock: Stock, images: Tensor, precision: str, canvas: Canvas) -> None:
        canvas.paint([self.run(stock, images, precision)])

    def describe(self, stock: Stock, precision: str) -> str:
        return f"{_described(stock, precision)}, on the whole image at once"


def _described(stock: Stock, precision: str) -> str:
    reduces = stock.device.type == "cuda"
    return f"the PyTorch path on {stock.device}, {in_precision(precision, reduces)}"
