"""The fused kernel as a back end."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lmlt_arch.engine.backend import MAX_GPU_PIXELS, Backend, in_precision
from lmlt_arch.engine.canvas import Canvas
from lmlt_arch.engine.cpu import native
from lmlt_arch.engine.cpu.packing import pack
from lmlt_arch.engine.structure import Unmodified
from lmlt_arch.families.family import Packing, scale_of
from lmlt_arch.families.layers import Array, Convolution, Dense, Layer


class FusedKernel(Backend):
    name = "the fused CPU kernel"
    probe_shape = (1, 43, 53)  # one cell, since every first call on a CPU waits for it

    def __init__(self, found: Unmodified, precision: str, max_pixels: int = MAX_GPU_PIXELS) -> None:
        super().__init__(found, precision, max_pixels)
        self.packing = cast(Packing, found.family.packing)
        self.blocks = len(found.family.blocks(found.network))
        self.arrays = [weight.detach().numpy() for weight in found.weights]  # views, not copies
        self.packed: tuple[object, Array] | None = None

    @staticmethod
    def covers(found: Unmodified) -> bool:
        packing = found.family.packing
        return (
            (found.device.type, found.dtype) == ("cpu", torch.float32)
            and found.channels <= 3
            and packing is not None
            and packing.covers(found.network)
            and native.chosen() is not None
        )

    @property
    def precision(self) -> str:
        return "bfloat16" if self.wanted == "bfloat16" and _kernel().has_bfloat16 else "float32"

    def run(self, images: Tensor) -> Tensor:
        n, c, h, w = images.shape
        s = scale_of(self.found.network)
        output = np.empty((n, 3, h * s, w * s), np.float32)
        self._call(images, output=output)
        return torch.from_numpy(np.ascontiguousarray(output[:, :c]))

    def write_into(self, images: Tensor, canvas: Canvas) -> None:
        if self.found.channels == 3 and canvas.pixels.dtype.kind == "u":
            self._call(images, canvas=canvas.pixels, progress=canvas.progress)
        else:
            canvas.write([self.run(images)])

    def _call(self, images: Tensor, **results: Any) -> None:
        pixels = np.ascontiguousarray(images.detach().numpy())
        n, c, h, w = pixels.shape
        s = scale_of(self.found.network)
        if c < 3:
            pixels = np.pad(pixels, [(0, 0), (0, 3 - c), (0, 0), (0, 0)])
        sizes = {"batch": n, "height": h, "width": w, "scale": s, "blocks": self.blocks}
        _kernel().call(self.packing.entry, weights=self._weights(), input=pixels, **sizes | results)

    def describe(self) -> str:
        return f"{self.name} ({_kernel().build}), {in_precision(self.wanted, self.precision)}"

    def _weights(self) -> Array:
        # Compared by content: writes through `.data`, like BasicSR's EMA, leave no other trace.
        source = (self.precision, list(map(np.ndarray.tobytes, self.arrays)))
        if self.packed is None or self.packed[0] != source:
            layers = _for_three_channels(
                self.packing.layers(self.found.network), self.found.channels
            )
            self.packed = (source, pack(layers, self.precision == "bfloat16"))
        return self.packed[1]


def _kernel() -> native.Kernel:
    return cast(native.Kernel, native.chosen())


def _for_three_channels(layers: Iterable[Layer], channels: int) -> list[Layer]:
    """Pads the first and last layer with zero weights, since the kernel takes three channels."""
    first, last, *body = cast(Iterable[Any], layers)
    inputs, outputs = (
        size // channels * (3 - channels) for size in (first.weight.shape[1], len(last.weight))
    )
    return [
        Dense(np.pad(first.weight, [(0, 0), (0, inputs)]), first.bias),
        Convolution(np.pad(last.weight, [(0, outputs), (0, 0)]), np.pad(last.bias, (0, outputs))),
        *body,
    ]
