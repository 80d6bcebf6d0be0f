"""Tells where our Triton kernels can run."""

import functools
import importlib
import os

import torch


def is_interpreted(device: torch.device) -> bool:
    """Triton's interpreter runs the kernels on a CPU, slowly. It serves for tests."""
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def unsupported_reason(device: torch.device) -> str | None:
    """Returns why the kernels cannot run here, or None. A missing C compiler shows only later."""
    if not is_interpreted(device):
        if device.type != "cuda" or torch.version.hip:
            return "it needs an NVIDIA GPU"
        if torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs a GPU of compute capability 8.0 (Ampere) or later"
    try:
        language = importlib.import_module("triton.language")
    except ImportError:
        return "the triton package is missing"
    if not hasattr(language, "gather"):
        return "it needs a newer Triton, which comes with a newer torch"
    return None
