"""Devices, and the arithmetic on them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.precisions import PRECISION_NAMES

PRECISIONS: dict[str, torch.dtype] = {name: getattr(torch, name) for name in PRECISION_NAMES}


@contextmanager
def arithmetic(device: torch.device, precision: str) -> Iterator[None]:
    """On CUDA: half precision where asked for, and otherwise true float32, not TF32."""
    if device.type != "cuda":
        yield
        return
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with torch.autocast("cuda", PRECISIONS[precision], enabled=precision != "float32"):
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def pick_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {name} cannot be used: {first_line(error)}") from None
