"""The fused kernel as a back end."""

from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from lmlt_arch.engine.backend import in_precision
from lmlt_arch.engine.cpu import native
from lmlt_arch.engine.cpu.packing import pack
from lmlt_arch.engine.stock import Stock
from lmlt_arch.families.family import Packing, scale_of
from lmlt_arch.families.layers import Array


class FusedKernel:
    def __init__(self) -> None:
        self.packed: WeakKeyDictionary[nn.Module, tuple[object, Array]] = WeakKeyDictionary()

    def covers(self, stock: Stock) -> bool:
        packing = stock.family.packing
        return (
            (stock.device.type, stock.dtype) == ("cpu", torch.float32)
            and packing is not None
            and packing.covers(stock.network)
            and native.chosen() is not None
        )

    def run(self, stock: Stock, images: Tensor, precision: str) -> Tensor:
        kernel, packing = cast(native.Kernel, native.chosen()), cast(Packing, stock.family.packing)
        weights = self._weights(stock, packing, _reduces(kernel, precision))
        pixels = np.ascontiguousarray(images.detach().numpy())
        (n, _, h, w), s = pixels.shape, scale_of(stock.network)
        output = np.empty((n, 3, h * s, w * s), np.float32)
        blocks = len(stock.family.blocks(stock.network))
        sizes = {"batch": n, "height": h, "width": w, "scale": s, "blocks": blocks}
        kernel.call(packing.entry, weights=weights, input=pixels, output=output, **sizes)
        return torch.from_numpy(output)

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
            entry = self.packed[owner] = (source, pack(packing.layers(stock.network), bfloat16))
        return entry[1]


def _reduces(kernel: native.Kernel, precision: str) -> bool:
    return precision == "bfloat16" and kernel.has_bfloat16
