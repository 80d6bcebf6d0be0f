"""Copies images to and from a CUDA GPU while it computes, through pinned memory."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmlt_arch.engine.canvas import Canvas, NotFinite

MAX_PINNED_PIXELS = 40_000_000  # of one image, so 8K fits. Torch never frees what it has pinned


def overlaps_copies(device: torch.device) -> bool:
    return device.type == "cuda"


def _pinned(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


@functools.cache
def _copy_stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    """Each direction has its own, or the next input would wait behind the last result."""
    return torch.cuda.Stream(device)


def uploaded(planes: NDArray[Any], device: torch.device) -> Tensor:
    """Returns a copy of (C, H, W) on the device. On CUDA, it does not wait for earlier work."""
    if not overlaps_copies(device) or planes[0].size > MAX_PINNED_PIXELS:
        return torch.tensor(np.ascontiguousarray(planes), device=device)
    staged = _pinned(planes.nbytes).view(getattr(torch, planes.dtype.name)).view(planes.shape)
    np.copyto(staged.numpy(), planes)
    computing = torch.cuda.current_stream(device)
    copying = _copy_stream(device, "up")
    with torch.cuda.stream(copying):
        tensor = staged.to(device, non_blocking=True)
    computing.wait_stream(copying)
    tensor.record_stream(computing)  # or its memory could be reused while the network reads it
    return tensor


class QueuedCanvas(Canvas):
    """A canvas of uint8 or uint16 without alpha, whose `write` only queues the work on the GPU.

    Its pixels are valid once `wait` has returned.
    """

    def __init__(
        self, shape: tuple[int, int, int], dtype: np.dtype[Any], is_grey: bool, device: torch.device
    ) -> None:
        stored = torch.uint8 if dtype == np.uint8 else torch.int16  # the same bits as uint16
        self.host = _pinned(int(np.prod(shape)) * dtype.itemsize).view(stored).view(shape)
        super().__init__(self.host.numpy().view(dtype))
        self.has_equal_channels = is_grey
        self.device = device
        self.total = torch.zeros(1, device=device)  # of all values, which shows a NaN
        self.total_on_host = _pinned(self.total.nbytes).view(self.total.dtype)
        self.copied = torch.cuda.Event(blocking=True)  # waiting for it leaves the core to others

    @property
    def is_grey(self) -> bool:
        return self.has_equal_channels

    def write(self, strips: Iterable[Tensor]) -> None:
        super().write(strips)
        self._download(self.total, self.total_on_host)
        self.copied.record(_copy_stream(self.device, "down"))

    def _check(self, planes: Tensor) -> None:
        self.total += planes.sum()

    def _store(self, planes: Tensor, where: slice) -> None:
        rows = self.host[where]
        if rows.dtype == torch.int16:
            planes = planes.int()  # whose upper half then wraps around, where a float's would not
        interleaved = torch.empty(rows.shape, dtype=rows.dtype, device=self.device)
        self._download(interleaved.copy_(planes.permute(1, 2, 0)), rows)

    def _download(self, tensor: Tensor, host: Tensor) -> None:
        copying = _copy_stream(self.device, "down")
        copying.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(copying):
            host.copy_(tensor, non_blocking=True)
        tensor.record_stream(copying)

    def is_ready(self) -> bool:
        return self.copied.query()

    def wait(self) -> None:
        self.copied.synchronize()
        if not np.isfinite(self.total_on_host.numpy()).all():
            raise NotFinite
