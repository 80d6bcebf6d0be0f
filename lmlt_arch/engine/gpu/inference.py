"""The fused Triton kernels as a back end."""

import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lmlt_arch.archs.escanet_arch import ESCANet
from lmlt_arch.archs.lmlt_arch import LMLT
from lmlt_arch.engine.backend import MAX_GPU_PIXELS, StripBackend, in_precision
from lmlt_arch.engine.devices import PRECISIONS
from lmlt_arch.engine.gpu.support import is_interpreted, unsupported_reason
from lmlt_arch.engine.structure import Unmodified


def is_demanded() -> bool:
    return os.environ.get("LMLT_ARCH_KERNEL") == "triton"


class TritonKernels(StripBackend):
    name = "the fused Triton path"
    compiles = True

    def __init__(self, found: Unmodified, precision: str, max_pixels: int = MAX_GPU_PIXELS) -> None:
        super().__init__(found, precision, max_pixels)
        reason = unsupported_reason(found.device)
        if reason:
            raise RuntimeError(reason)
        if is_interpreted(found.device):
            self.probe_shape = (1, 43, 53)  # there, one cell takes a minute
        self.fused: Callable[[Tensor], Iterator[Tensor]] | None = None

    @staticmethod
    def covers(found: Unmodified) -> bool:
        """Accepts the published networks at the widths whose tiles fit a GPU's registers."""
        wanted = found.device.type == "cuda" and os.environ.get("LMLT_ARCH_KERNEL") != "off"
        network = found.network
        options = found.options
        if not (wanted or is_demanded()) or found.dtype != torch.float32:
            return False
        if isinstance(network, LMLT):
            fits = options["dim"] <= 128 and found.channels <= 3
        elif isinstance(network, ESCANet):
            usual = network.layout == "split" and network.layer_norm
            hidden = options["dim"] * options.get("expand_rate", 0)
            fits = usual and options["dim"] in (32, 64) and hidden <= 128
        else:
            return False
        return fits and found.family.is_published(network)

    @staticmethod
    def takes(found: Unmodified, images: Tensor | None, first_call: bool, max_pixels: int) -> bool:
        if images is None:
            return True
        # ESCANet's kernels hold a whole image, where its strips need a third of the memory.
        if isinstance(found.network, ESCANet) and found.padded_pixels(images[:1]) > max_pixels:
            return False
        small = found.padded_pixels(images) <= MAX_GPU_PIXELS
        return is_demanded() or not (first_call and small)  # which may be the only call

    @property
    def precision(self) -> str:
        """The wanted precision, except bfloat16 in Triton's interpreter, which gets it wrong."""
        return self.wanted if self.wanted == "float16" else super().precision

    @property
    def uses_float16(self) -> bool:
        return self.precision != "bfloat16"  # a float32 operand is two parts in float16

    @property
    def autocast_precision(self) -> str:
        return "float32"  # the kernels round their own operands

    def strips(self, images: Tensor) -> Iterator[Tensor]:
        with torch.cuda.device_of(images):  # Triton launches on the current GPU
            self.fused = self.fused or self._fused()
            yield from self.fused(images)

    def _fused(self) -> Callable[[Tensor], Iterator[Tensor]]:
        from lmlt_arch.engine.gpu import escanet, lmlt  # they need Triton

        network = self.found.network
        dtype = PRECISIONS[self.precision]
        if isinstance(network, ESCANet):
            return escanet.Fused(network, dtype)
        assert isinstance(network, LMLT)
        return lmlt.Fused(network, dtype, self.max_pixels)

    def describe(self) -> str:
        start = "" if is_demanded() else " (PyTorch's for a small first image)"
        precision = in_precision(self.wanted, self.precision)
        return f"{self.name} on {self.found.device}{start}, {precision}"
