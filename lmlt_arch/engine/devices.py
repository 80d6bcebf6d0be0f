"""Devices, and the arithmetic on them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.memory import is_out_of_memory
from lmlt_arch.common.precisions import PRECISION_NAMES
from lmlt_arch.engine.tf32 import without_tf32

PRECISIONS: dict[str, torch.dtype] = {name: getattr(torch, name) for name in PRECISION_NAMES}


@contextmanager
def arithmetic(device: torch.device, precision: str) -> Iterator[None]:
    """On CUDA: half precision where asked for, and otherwise true float32, not TF32."""
    if device.type != "cuda":
        yield
        return
    # A cached cast would outlive the call inside a caller's autocast, and go stale in a graph.
    half = precision != "float32"
    with without_tf32(), torch.autocast("cuda", PRECISIONS[precision], half, cache_enabled=False):
        yield


def synchronize(device: torch.device) -> None:
    """Waits for the work that is queued on this device."""
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def is_out_of_gpu_or_host_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)


def pick_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {name} cannot be used: {first_line(error)}") from None
