"""Upscaling a user's image: grey stays grey, and measured values stay measured."""

from torch import nn

from lmlt_arch.engine.canvas import Progress
from lmlt_arch.images.raster import Pixels, Raster, is_grey
from lmlt_arch.upscaling.measured import upscale_measured
from lmlt_arch.upscaling.pixels import upscale_pixels
from lmlt_arch.weights.input_range import input_range_of


def upscale_image(
    model: nn.Module,
    pixels: Pixels,
    ensemble: bool = False,
    progress: Progress | None = None,
    measured: bool = False,
    white_level: int | None = None,
) -> Pixels:
    """(H, W, 1 to 4) to the same channels and type. `measured` applies to uint16."""
    channels = pixels.shape[2]
    if channels > 2 and is_grey(Raster(pixels).colour):  # the network would add colour fringes
        grey = pixels[..., [0, 3][: channels - 2]]
        result = upscale_image(model, grey, ensemble, progress, measured, white_level)
        return result.take([0, 0, 0, 1][:channels], axis=2)

    def upscale(values: Pixels) -> Pixels:
        return upscale_pixels(model, values, ensemble, progress)

    if measured and pixels.dtype == "uint16":
        return upscale_measured(upscale, pixels, white_level or input_range_of(model).white_level)
    return upscale(pixels)
