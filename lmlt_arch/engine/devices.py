"""Devices, and the arithmetic on them."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.memory import is_out_of_memory
from lmlt_arch.engine import PRECISION_NAMES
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


@contextmanager
def in_eval_mode(network: nn.Module) -> Iterator[None]:
    """Afterwards it restores the mode of each module, which `network.train()` would not do."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def why_no_gpu() -> str | None:
    """Explains why torch offers no GPU, or returns None if there is no sign of one."""
    if torch.backends.mps.is_available():
        return "BasicSR runs on CUDA or the CPU, not on this Apple GPU"
    if not (torch.cuda.device_count() or shutil.which("nvidia-smi")):
        return None
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build"
    cause = "torch finds no GPU"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = f"CUDA does not start: {first_line(error).partition('. ')[0].rstrip('.')}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is '{visible}', and {cause}"
    return f"{cause}. Check the driver with nvidia-smi. A container needs --gpus"
