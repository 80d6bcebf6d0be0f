"""Moves a batch from a loader worker to the device, as integers and without /dev/shm."""

import mmap
import multiprocessing.reduction
import os
import sys
import tempfile
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from lmlt_arch.common.errors import UserError
from lmlt_arch.data.base_dataset import CLEAN_KEY
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels


class IntegerImages(NamedTuple):
    stored: Tensor  # (N, C, H, W), of 8 or 16 bits


def collate_samples(samples: list[Any], as_integers: bool) -> Any:
    """Returns the batch, or the error that stands in place of one of its samples."""
    errors = [sample for sample in samples if isinstance(sample, UserError)]
    if errors:
        return errors[0]
    keys = [key for key in ("lq", "gt", CLEAN_KEY) if key in samples[0]] if as_integers else []
    images = {key: _stack_patches([sample.pop(key) for sample in samples]) for key in keys}
    rest = collate(samples, collate_fn_map=default_collate_fn_map | {Tensor: _stack_tensors})
    return images | rest if images else rest


def _stack_patches(patches: list[Pixels]) -> IntegerImages:
    dtype = torch.uint8
    h, w, c = patches[0].shape
    if any(patch.itemsize == 2 for patch in patches):
        patches = [p.astype(np.uint16) * 257 if p.itemsize == 1 else p for p in patches]
        dtype = torch.uint16
    planes = (plane for patch in patches for plane in cv2.split(patch))
    return IntegerImages(_tensor_of(planes, dtype, (len(patches), c, h, w)))


def _stack_tensors(tensors: list[Tensor], collate_fn_map: object) -> Tensor:
    stacked = torch.stack(tensors).detach()
    content = stacked.reshape(-1).view(torch.uint8).numpy()
    return _tensor_of([content], stacked.dtype, stacked.shape) if stacked.numel() else stacked


def _tensor_of(parts: Iterable[Pixels], dtype: torch.dtype, shape: tuple[int, ...]) -> Any:
    if sys.platform == "linux" and get_worker_info() is not None:
        return _TensorInFile(parts, dtype, shape)
    return torch.from_numpy(np.stack(list(parts))).view(dtype).view(shape)


class _TensorInFile:
    """Bytes in a nameless file, which the main process unpickles as a tensor.

    Torch would put them into /dev/shm, where Docker allows 64 MB: less than five batches at x4.
    """

    def __init__(self, parts: Iterable[Pixels], dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        with (
            open(os.memfd_create("batch"), "wb", 1 << 18)
            if hasattr(os, "memfd_create")  # conda's Pythons lack it
            else tempfile.TemporaryFile(buffering=1 << 18)
        ) as file:
            file.writelines(part.data for part in parts)
            self.arguments = multiprocessing.reduction.DupFd(file.fileno()), dtype, shape

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_tensor, self.arguments


def _map_tensor(descriptor: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    with open(descriptor.detach(), "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype).view(shape)


class Upload:
    """`start` copies a batch to the GPU in the background, and `finish` makes floats of it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # These are tensors, since CUDA would multiply by a number's reciprocal, which rounds.
        self.white = {
            dtype: torch.full((), float(torch.iinfo(dtype).max), device=device)
            for dtype in (torch.uint8, torch.uint16)
        }

    def start(self, batch: Any) -> Any:
        keys = _integer_keys(batch)
        if self.stream is None or not keys:
            return batch
        with torch.cuda.stream(self.stream):
            moved = {k: batch[k].stored.to(self.device, non_blocking=True) for k in keys}
        return batch | {key: IntegerImages(stored) for key, stored in moved.items()}

    def finish(self, batch: Any) -> Any:
        keys = _integer_keys(batch)
        if not keys:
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


def _integer_keys(batch: Any) -> list[str]:
    entries = batch.items() if isinstance(batch, dict) else ()
    return [key for key, value in entries if isinstance(value, IntegerImages)]
