"""Why torch offers no GPU on a machine that has one."""

import os
import shutil
import warnings
from pathlib import Path

import torch

from lmlt_arch.common.errors import first_line

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def why_no_gpu() -> str | None:
    """None where there is no sign of a card."""
    if torch.backends.mps.is_available():
        return "BasicSR runs on CUDA or the CPU, not on this Apple GPU"
    if not _gpu_is_present():
        return None
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = f"CUDA does not start: {first_line(error).partition('. ')[0].rstrip('.')}"
    else:
        cause = "torch finds no card"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is '{visible}', and {cause}"
    return f"{cause}. Check the driver with nvidia-smi. A container needs --gpus"


def _gpu_is_present() -> bool:
    on_the_bus = (
        (slot / "vendor").read_text().startswith(_NVIDIA)
        and (slot / "class").read_text().startswith(_DISPLAY_CLASS)
        for slot in PCI_DEVICES.glob("*")
    )
    return torch.cuda.device_count() > 0 or bool(shutil.which("nvidia-smi")) or any(on_the_bus)
