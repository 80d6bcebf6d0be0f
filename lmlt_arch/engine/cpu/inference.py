"""The fused kernel as a back end."""

from collections.abc import Iterable
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from lmlt_arch.engine.backend import in_precision
from lmlt_arch.engine.canvas import Canvas
from lmlt_arch.engine.cpu import native
from lmlt_arch.engine.cpu.packing import pack
from lmlt_arch.engine.stock import Stock
from lmlt_arch.families.family import Packing, scale_of
from lmlt_arch.families.layers import Array, Convolution, Dense, Layer


class FusedKernel:
    def __init__(self) -> None:
        self.packed: WeakKeyDictionary[nn.Module, tuple[object, Array]] = WeakKeyDictionary()

    def covers(self, stock: Stock) -> bool:
        packing = stock.family.packing
        return (
            (stock.device.type, stock.dtype) == ("cpu", torch.float32)
            and stock.channels <= 3
            and packing is not None
            and packing.covers(stock.network)
            and native.chosen() is not None
        )

    def run(self, stock: Stock, images: Tensor, precision: str) -> Tensor:
        (n, c, h, w), s = images.shape, scale_of(stock.network)
        output = np.empty((n, 3, h * s, w * s), np.float32)
        self._call(stock, images, precision, output=output)
        return torch.from_numpy(np.ascontiguousarray(output[:, :c]))

    def paint(self, stock: Stock, images: Tensor, precision: str, canvas: Canvas) -> None:
        if stock.channels == 3 and canvas.pixels.dtype.kind == "u":
            self._call(stock, images, precision, picture=canvas.pixels, progress=canvas.progress)
        else:
            canvas.paint([self.run(stock, images, precision)])

    def _call(self, stock: Stock, images: Tensor, precision: str, **results: Any) -> None:
        kernel, packing = cast(native.Kernel, native.chosen()), cast(Packing, stock.family.packing)
        weights = self._weights(stock, packing, _reduces(kernel, precision))
        pixels = np.ascontiguousarray(images.detach().numpy())
        (n, c, h, w), s = pixels.shape, scale_of(stock.network)
        if c < 3:
            pixels = np.pad(pixels, [(0, 0), (0, 3 - c), (0, 0), (0, 0)])
        blocks = len(stock.family.blocks(stock.network))
        sizes = {"batch": n, "height": h, "width": w, "scale": s, "blocks": blocks}
        kernel.call(packing.entry, weights=weights, input=pixels, **sizes | results)

    def describe(self, stock: Stock, precision: str) -> str:
        kernel = cast(native.Kernel, native.chosen())
        digits = in_precision(precision, _reduces(kernel, precision))
        return f"the fused CPU kernel ({kernel.build}), {digits}"

    def _weights(self, stock: Stock, packing: Packing, bfloat16: bool) -> Array:
        # Compared by content: writes through `.data`, like BasicSR's EMA, leave no other trace.
        content = [weight.detach().numpy().tobytes() for weight in stock.weights]
        source = (bfloat16, stock.options, content)
        owner = stock.family.blocks(stock.network)[0]  # every twin of a network has the same one
        entry = self.packed.get(owner)
        if entry is None or entry[0] != source:
            layers = _for_three_channels(packing.layers(stock.network), stock.channels)
            entry = self.packed[owner] = (source, pack(layers, bfloat16))
        return entry[1]


def _for_three_channels(layers: Iterable[Layer], channels: int) -> list[Layer]:
    """The kernel takes three. Those that a network lacks get weights of zero at both its ends."""
    first, last, *body = cast(Iterable[Any], layers)
    inputs, outputs = (
        size // channels * (3 - channels) for size in (first.weight.shape[1], len(last.weight))
    )
    return [
        Dense(np.pad(first.weight, [(0, 0), (0, inputs)]), first.bias),
        Convolution(np.pad(last.weight, [(0, outputs), (0, 0)]), np.pad(last.bias, (0, outputs))),
        *body,
    ]


def _reduces(kernel: native.Kernel, precision: str) -> bool:
    return precision == "bfloat16" and kernel.has_bfloat16
