"""Upscales the pixels of one image."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.memory import is_gpu_full
from lmlt_arch.engine.backend import Backend
from lmlt_arch.engine.canvas import Canvas, Progress
from lmlt_arch.engine.devices import device_of
from lmlt_arch.engine.fast_path import FastPath
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.engine.tiling import Tiler, measurements_of
from lmlt_arch.engine.transfers import uploaded
from lmlt_arch.images.raster import Pixels, Raster
from lmlt_arch.upscaling.transparency import bound_alpha, fill_transparent

_BAND = 512
AnyCanvas = TypeVar("AnyCanvas", bound=Canvas)


def as_batch(pixels: Pixels, channels: int = 3, device: torch.device | None = None) -> Tensor:
    """Converts (H, W, C) to a float32 batch in 0 to 1. A grey network gets each channel apart."""
    planes = pixels.transpose(2, 0, 1)
    is_for_a_gpu = device is not None and device.type != "cpu"
    if not (is_for_a_gpu and pixels.dtype == np.uint8):  # a GPU converts those faster
        planes = planes.astype(np.float32, order="C")
    values = uploaded(planes, device) if device and is_for_a_gpu else torch.from_numpy(planes)
    values = values.float().div_(Raster(pixels).white)
    return values[:, None] if channels == 1 else values.expand(1, 3, -1, -1)


def image_channels(model: nn.Module) -> int:
    channels = geometry_of(model).channels
    if channels not in (1, 3):
        raise UserError(f"This network takes {channels} channels, and an image has one or three.")
    return channels


def upscale_pixels(
    model: nn.Module, pixels: Pixels, ensemble: bool = False, progress: Progress | None = None
) -> Pixels:
    """Upscales (H, W, 1 to 4), and keeps its channels and type. Alpha goes as a grey image."""

    def through_network(planes: Pixels, channels: int, told: Progress | None) -> Pixels:
        def new_canvas(height: int, width: int) -> Canvas:
            return Canvas(np.empty((height, width, channels), pixels.dtype), told)

        batch = as_batch(planes, image_channels(model), device_of(model))
        eight_bits = pixels.dtype == np.uint8
        return upscale_into(new_canvas, model, batch, eight_bits, ensemble, told).pixels

    def half(done_before: float) -> Progress | None:
        return progress and (lambda done: progress(done_before + done / 2))

    if not Raster(pixels).has_alpha:
        return through_network(pixels, pixels.shape[2], progress)
    alpha = pixels[..., -1]
    # At a scale of 1, a network may change brightness, which would be no upscaling of alpha.
    is_upscaled = alpha.min() < alpha.max() and geometry_of(model).scale > 1
    colour = fill_transparent(pixels)
    result = through_network(colour, pixels.shape[2], half(0) if is_upscaled else progress)
    if is_upscaled:
        result[..., -1:] = through_network(alpha[..., None], 1, half(0.5))
        bound_alpha(result[..., -1], alpha)
    else:
        result[..., -1] = alpha if result.shape == pixels.shape else alpha.max()
    return result


@torch.no_grad()
def upscale_into(
    new_canvas: Callable[[int, int], AnyCanvas],
    model: nn.Module,
    batch: Tensor,
    eight_bits: bool,
    ensemble: bool,
    progress: Progress | None = None,
) -> AnyCanvas:
    """Returns a canvas with the result for one image. `new_canvas` takes a height and a width."""
    batch = batch.to(next(model.parameters()).dtype).contiguous()

    def take_strips(strips: Iterable[Tensor], scale: int) -> AnyCanvas:
        canvas = new_canvas(batch.shape[2] * scale, batch.shape[3] * scale)
        canvas.write(strips)
        return canvas

    def take_whole(output: Tensor) -> AnyCanvas:
        if output.shape[1] != batch.shape[1]:
            raise UserError(f"This network makes {output.shape[1]} channels of {batch.shape[1]}.")
        canvas = new_canvas(output.shape[2], output.shape[3])
        canvas.write([output])
        return canvas

    def through_backend(backend: Backend) -> AnyCanvas | None:
        if not backend.has_room_for(batch):
            return None
        if ensemble:
            return take_whole(self_ensemble(backend.run, batch, progress))
        scale = geometry_of(model).scale
        canvas = new_canvas(batch.shape[2] * scale, batch.shape[3] * scale)
        backend.write_into(batch, canvas)
        return canvas

    if isinstance(model.forward, FastPath):
        try:
            canvas = model.forward.with_backend(batch, eight_bits, through_backend)
            if canvas:
                return canvas
        except RuntimeError as error:
            if not is_gpu_full(error):  # tiles may still fit where the thinnest strips did not
                raise
    measurements = measurements_of(model, batch.device)
    if ensemble:
        return take_whole(self_ensemble(Tiler(model, model, measurements).run, batch, progress))
    return Tiler(model, model, measurements, progress).attempt(batch, take_whole, take_strips)


def resized(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Resizes to (height, width) with Pillow's Lanczos. OpenCV's would alias as it shrinks."""
    if pixels.shape[:2] == size:
        return pixels
    result = np.empty((*size, pixels.shape[2]), pixels.dtype)
    for channel in range(pixels.shape[2]):  # Pillow holds 16 bits only as grey
        # One axis at a time, as Pillow would, but in bands: a whole plane's copies are large.
        narrow = np.empty((len(pixels), size[1]), pixels.dtype)
        for top in range(0, len(pixels), _BAND):
            rows = pixels[top : top + _BAND, :, channel]
            narrow[top : top + _BAND] = _lanczos(rows, len(rows), size[1])
        for left in range(0, size[1], _BAND):
            columns = narrow[:, left : left + _BAND]
            result[:, left : left + _BAND, channel] = _lanczos(columns, size[0], columns.shape[1])
        del narrow, columns
    return result


def _lanczos(plane: Pixels, height: int, width: int) -> Pixels:
    image = Image.fromarray(np.ascontiguousarray(plane))
    return np.asarray(image.resize((width, height), Image.Resampling.LANCZOS))


def self_ensemble(
    model: Callable[[Tensor], Tensor], batch: Tensor, progress: Progress | None = None
) -> Tensor:
    """Returns the mean of the outputs over the eight flips and rotations."""
    total = model(batch.clone())  # a network may work on its input in place
    for case in range(1, 8):
        if progress:
            progress(case / 8)
        flips = [axis for axis, bit in ((-2, 1), (-1, 2)) if case & bit]
        turn = (-2, -1) if case & 4 else (-1, -1)
        result = model(batch.flip(flips).transpose(*turn).contiguous()).transpose(*turn)
        for channel in range(total.shape[1]):  # a flip makes a copy, so take a plane at a time
            total[:, channel : channel + 1] += result[:, channel : channel + 1].flip(flips)
        del result
    return total.div_(8)
