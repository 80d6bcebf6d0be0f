"""A batch on its way from a worker to the device: integers until it is there, and no /dev/shm."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from lmlt_arch.common.errors import UserError
from lmlt_arch.data.samples import CLEAN_KEY
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels

_PIXEL_KEYS = ("lq", "gt", CLEAN_KEY)


class Levels(NamedTuple):
    stored: Tensor  # (N, C, H, W), of 8 or 16 bits


def gather(samples: list[Any], as_integers: bool) -> Any:
    """The batch, or the error that a sample holds."""
    if errors := [sample for sample in samples if isinstance(sample, UserError)]:
        return errors[0]
    keys = [key for key in _PIXEL_KEYS if key in samples[0]] if as_integers else []
    pixels = {key: _levels([sample.pop(key) for sample in samples]) for key in keys}
    rest = collate(samples, collate_fn_map=default_collate_fn_map | {Tensor: _stack})
    return pixels | rest if pixels else rest


def _levels(patches: list[Pixels]) -> Levels:
    deep = any(patch.itemsize == 2 for patch in patches)
    if deep:
        patches = [p.astype(np.uint16) * 257 if p.itemsize == 1 else p for p in patches]
    planes = (plane for patch in patches for plane in cv2.split(patch))
    if _in_linux_worker():
        stored = _shared(planes).view(torch.uint16 if deep else torch.uint8)
    else:
        stored = torch.from_numpy(np.stack(list(planes)))
    return Levels(stored.view(len(patches), -1, *patches[0].shape[:2]))


def _stack(tensors: list[Tensor], collate_fn_map: object) -> Tensor:
    stacked = torch.stack(tensors)
    if not (_in_linux_worker() and stacked.numel()):
        return stacked
    content = stacked.detach().reshape(-1).view(torch.uint8).numpy()
    return _shared([content]).view(stacked.dtype).view(stacked.shape)


def _in_linux_worker() -> bool:
    return sys.platform == "linux" and get_worker_info() is not None


def _shared(parts: Iterable[Pixels]) -> Tensor:
    """Their bytes in a nameless memory file, which torch hands on as it is.

    Torch's own files lie in /dev/shm, where Docker allows 64 MB: less than five batches at x4.
    """
    descriptor = _libc().memfd_create(b"batch", 0)  # conda's Pythons lack `os.memfd_create`
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb", buffering=1 << 18) as file:
        for part in parts:  # writing costs half of what a fault for each mapped page would
            file.write(part.data)
        file.flush()
        storage = cast(Any, torch.UntypedStorage)._new_shared_fd_cpu(descriptor, file.tell())
    return torch.empty(0, dtype=torch.uint8).set_(storage)


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None, use_errno=True)


class Upload:
    """`start` copies a batch while the step before it runs, and `finish` makes floats of it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # As tensors, since CUDA would multiply by a number's reciprocal, which rounds otherwise.
        self.white = {
            dtype: torch.full((), float(torch.iinfo(dtype).max), device=device)
            for dtype in (torch.uint8, torch.uint16)
        }

    def start(self, batch: Any) -> Any:
        if self.stream is None or not (keys := _keys_of_levels(batch)):
            return batch
        with torch.cuda.stream(self.stream):
            moved = {k: batch[k].stored.to(self.device, non_blocking=True) for k in keys}
        return batch | {key: Levels(stored) for key, stored in moved.items()}

    def finish(self, batch: Any) -> Any:
        if not (keys := _keys_of_levels(batch)):
            return batch
        if self.stream is not None:
            computing = torch.cuda.current_stream(self.device)
            computing.wait_stream(self.stream)
            for key in keys:
                batch[key].stored.record_stream(computing)
        return batch | {key: self._floats(batch[key].stored) for key in keys}

    def _floats(self, stored: Tensor) -> Tensor:
        white = self.white[stored.dtype]
        if stored.is_cpu:  # in one thread: torch's would go on spinning on the workers' cores
            return torch.from_numpy(np.divide(stored.numpy(), white.numpy(), dtype=np.float32))
        return stored.float().div_(white)


def _keys_of_levels(batch: Any) -> list[str]:
    entries = batch.items() if isinstance(batch, dict) else ()
    return [key for key, value in entries if isinstance(value, Levels)]
