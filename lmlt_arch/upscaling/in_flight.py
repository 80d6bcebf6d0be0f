"""Starts on the next images before the last has arrived, so that a GPU never waits for the host."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from torch import nn

from lmlt_arch.engine import transfers
from lmlt_arch.engine.canvas import NotFinite, Progress
from lmlt_arch.engine.devices import device_of
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.images.raster import Pixels, Raster, is_grey
from lmlt_arch.upscaling.images import upscale_image
from lmlt_arch.upscaling.options import UpscaleOptions
from lmlt_arch.upscaling.pixels import as_batch, image_channels, upscale_into

QUEUED_IMAGES = 2  # behind the one that the host waits for
Item = TypeVar("Item")


@dataclass(frozen=True)
class Upscaling:
    """An image that a device may still be working on. Only the thread that started it may ask."""

    result: Callable[[], Pixels]
    is_ready: Callable[[], bool] = lambda: True


def start_upscaling(
    model: nn.Module,
    pixels: Pixels,
    options: UpscaleOptions,
    measured: bool,
    progress: Progress | None = None,
) -> Upscaling:
    """Gives what `upscale_image` gives. On CUDA, it returns as soon as the work is queued."""
    upscale_now = partial(
        upscale_image,
        model,
        pixels,
        ensemble=options.ensemble,
        progress=progress,
        measured=measured,
        white_level=options.white_level,
    )
    if measured or not _can_be_queued(model, pixels):
        upscaled = upscale_now()
        return Upscaling(lambda: upscaled)
    canvas = _queued(model, pixels, options.ensemble)

    def result() -> Pixels:
        try:
            canvas.wait()
        except NotFinite:  # this way falls back from float16, or else raises it again
            return upscale_now()
        return canvas.pixels

    return Upscaling(result, canvas.is_ready)


def _can_be_queued(model: nn.Module, pixels: Pixels) -> bool:
    """Alpha needs more work on the host, and so do measured values."""
    upscaled_pixels = pixels.shape[0] * pixels.shape[1] * geometry_of(model).scale ** 2
    return (
        transfers.overlaps_copies(device_of(model))
        and upscaled_pixels <= transfers.MAX_PINNED_PIXELS
        and pixels.dtype in (np.uint8, np.uint16)
        and not Raster(pixels).has_alpha
    )


def _queued(model: nn.Module, pixels: Pixels, ensemble: bool) -> transfers.QueuedCanvas:
    device = device_of(model)
    grey = is_grey(pixels)

    def new_canvas(height: int, width: int) -> transfers.QueuedCanvas:
        return transfers.QueuedCanvas((height, width, pixels.shape[2]), pixels.dtype, grey, device)

    batch = as_batch(pixels[..., :1] if grey else pixels, image_channels(model), device)
    return upscale_into(new_canvas, model, batch, pixels.dtype == np.uint8, ensemble)


def when_due(started: Iterable[tuple[Item, Upscaling]]) -> Iterator[tuple[Item, Upscaling]]:
    """Yields each in order, once it is ready or enough others have been started behind it."""
    queue: deque[tuple[Item, Upscaling]] = deque()
    for entry in started:
        queue.append(entry)
        del entry  # its result may be a gigabyte
        while queue and (len(queue) > QUEUED_IMAGES or queue[0][1].is_ready()):
            yield queue.popleft()
    while queue:
        yield queue.popleft()
