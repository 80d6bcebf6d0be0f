"""True float32 on CUDA, whichever of torch's two sets of switches the host program uses."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# The switches belong to the process, and `DataParallel` calls from a thread for each card.
_lock, _users, _undo = threading.Lock(), 0, ExitStack()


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
    """A switch that followed the host's general setting goes on following it."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != "tf32":
        switch.fp32_precision = "tf32"
