"""Finds the half precision that a GPU gains from."""

import functools
from typing import Literal

import torch
from torch.nn import functional as F

from lmlt_arch.engine.timing import race

RACE_SECONDS = 0.1


def has_bfloat16(device: torch.device) -> bool:
    """Whether the GPU computes in bfloat16. Torch emulates it on NVIDIA's before Ampere."""
    return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def is_float16_faster(device: torch.device) -> bool:
    """Whether float16 is faster than float32 on this GPU.

    A T4 and a GTX 16 card have the same compute capability, but only the first has tensor cores.
    So a GPU from before Ampere is timed, on one convolution.
    """
    if has_bfloat16(device):
        return True

    def convolution(dtype: torch.dtype) -> functools.partial[torch.Tensor]:
        features, kernel = (
            torch.full(shape, 0.01, device=device, dtype=dtype).permute(0, 3, 1, 2)
            for shape in ((1, 256, 256, 64), (64, 3, 3, 64))
        )
        return functools.partial(F.conv2d, features, kernel, padding=1)

    with torch.autocast(device.type, enabled=False):
        half, full = race(
            [convolution(torch.float16), convolution(torch.float32)], RACE_SECONDS, device
        )
    return half < full


def training_precision(device: torch.device) -> Literal["float32", "bfloat16", "float16"]:
    """Returns what `train.precision: auto` means here. On most CPUs, float32 is the fastest."""
    if device.type != "cuda":
        return "float32"
    if has_bfloat16(device):
        return "bfloat16"
    return "float16" if is_float16_faster(device) else "float32"
