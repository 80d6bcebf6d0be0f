"""Picks a device, and sets the precision of the arithmetic on it."""

import os
import shutil
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.engine import PRECISION_NAMES

# The switches belong to the process, and `DataParallel` calls from a thread for each GPU.
_lock = threading.Lock()
_users = 0
_undo = ExitStack()
PRECISIONS: dict[str, torch.dtype] = {name: getattr(torch, name) for name in PRECISION_NAMES}


@contextmanager
def arithmetic(device: torch.device, precision: str) -> Iterator[None]:
    """On CUDA, selects half precision if that is asked for, and otherwise float32 without TF32."""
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


def is_finite(values: torch.Tensor) -> bool:
    """Whether no value is NaN or infinite. A sum shows that in one pass, and without a mask."""
    return bool(values.sum(dtype=torch.promote_types(values.dtype, torch.float32)).isfinite())


def pick_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {name} cannot be used: {first_line(error)}") from None


@contextmanager
def in_eval_mode(network: nn.Module) -> Iterator[None]:
    """Switches to eval mode, and afterwards restores the mode of each module on its own."""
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
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return f"CUDA_VISIBLE_DEVICES is '{visible}', and {cause}"
    return f"{cause}. Check the driver with nvidia-smi. A container needs --gpus"


@contextmanager
def without_tf32() -> Iterator[None]:
    global _users
    with _lock:
        if _users == 0:
            _switch_off()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _undo.close()


def _switch_off() -> None:
    cudnn: Any = torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # the older switches raise once a host has set one of these
        for switch in (cudnn.conv, torch.backends.cuda.matmul):
            if switch.fp32_precision == "tf32":
                switch.fp32_precision = "ieee"
                _undo.callback(_back_to_tf32, switch)
    else:
        for switch in (cudnn, torch.backends.cuda.matmul):
            if switch.allow_tf32:
                switch.allow_tf32 = False
                _undo.callback(setattr, switch, "allow_tf32", True)


def _back_to_tf32(switch: Any) -> None:
    """Restores a switch. One that followed the host's general setting follows it again."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != "tf32":
        switch.fp32_precision = "tf32"


def device_of(network: torch.nn.Module) -> torch.device:
    """Returns where the weights are. A network without any runs on the CPU."""
    return next(network.parameters(), torch.empty(0)).device
