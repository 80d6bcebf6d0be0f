"""Upscales a user's image so that grey stays grey, and measured values keep their meaning.

The networks know 8-bit photos, so they take a dim 16-bit image for black and a bright pixel for
noise. Such data is therefore stretched over their range. The result is then corrected until the
pixels that come from each input pixel have its value as their mean.
"""

from collections.abc import Callable

import numpy as np
from torch import nn

from lmlt_arch.engine.canvas import Progress
from lmlt_arch.images.depth import FULL_RANGE, white_level_for
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels, Raster, is_grey
from lmlt_arch.upscaling.pixels import fill_transparent, upscale_pixels
from lmlt_arch.weights.input_range import input_range_of

HEADROOM = 1 / 8  # of the data's range at each end, for the overshoot at edges
SMOOTH_ROUNDS = 3  # they leave so little to the exact correction that it shows no blocks
BAND, MARGIN = 128, 2 * SMOOTH_ROUNDS + 2  # in input rows. Each round reaches two rows further


def upscale_image(
    model: nn.Module,
    pixels: Pixels,
    ensemble: bool = False,
    progress: Progress | None = None,
    measured: bool = False,
    white_level: int | None = None,
) -> Pixels:
    """Upscales (H, W, 1 to 4), and keeps its channels and type. `measured` applies to uint16."""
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


def upscale_measured(
    upscale: Callable[[Pixels], Pixels], pixels: Pixels, white_level: int | None
) -> Pixels:
    """With a `white_level`, the values are only divided by it, and the result is not corrected."""
    colour = fill_transparent(pixels)
    darkest, brightest = int(colour.min()), int(colour.max())
    if white_level is None:
        # The correction restores a few hot pixels. The rest should not be left black for them.
        usual = int(np.percentile(colour[::3, ::3], 99))
        brightest = min(brightest, darkest + 16 * (usual - darkest + 1))
        headroom = max(brightest - darkest, 1) * HEADROOM
        black, white = darkest - headroom, brightest + headroom
    else:
        black, white = 0, white_level_for(brightest, white_level)
    step = (white - black) / FULL_RANGE
    stretched = pixels.copy()
    Raster(stretched).colour[:] = _as_16_bits((colour - np.float32(black)) / step)
    result = upscale(stretched)
    levels = (black + step * np.arange(FULL_RANGE + 1)).astype(np.float32)
    for channel in range(colour.shape[2]):
        plane = result[..., channel]
        # At a scale of 1, the correction would give the input back.
        if white_level is None and len(result) > len(pixels):
            _correct_in_bands(plane, levels, colour[..., channel])
        else:
            plane[:] = _as_16_bits(levels)[plane]
    return result


def _as_16_bits(values: Pixels) -> Pixels:
    return values.round().clip(0, FULL_RANGE).astype(np.uint16)


def _correct_in_bands(plane: Pixels, levels: Pixels, measured: Pixels) -> None:
    """Corrects a plane in place, band by band. `levels` maps its values back to the data's."""
    scale, finished = len(plane) // len(measured), None
    for top in range(0, len(measured), BAND):
        first, end = max(top - MARGIN, 0), top + BAND + MARGIN
        band = levels[plane[first * scale : end * scale]]
        if finished is not None:  # only now, since this band's margin reads those rows
            plane[(top - BAND) * scale : top * scale] = finished
        _correct(band, measured[first:end].astype(np.float32))
        finished = _as_16_bits(band[(top - first) * scale :][: BAND * scale])
    plane[top * scale :] = finished


def _correct(large: Pixels, measured: Pixels) -> None:
    """Back-projects in place, and keeps each cell near the values around its input pixel."""

    def cell_means() -> Pixels:
        return cv2.resize(large, measured.shape[::-1], interpolation=cv2.INTER_AREA)

    def over_cells(values: Pixels, method: int = cv2.INTER_NEAREST_EXACT) -> Pixels:
        return cv2.resize(values, large.shape[::-1], interpolation=method)

    # A bright spot may peak, but gets no dark ring: the median around it is the background.
    median, around = cv2.medianBlur(measured, 3), np.ones((3, 3), np.uint8)
    lowest = (2 * cv2.erode(measured, around) - median).clip(0, FULL_RANGE)
    highest = (2 * cv2.dilate(measured, around) - median).clip(0, FULL_RANGE)
    floor, ceiling = over_cells(lowest), over_cells(highest)
    for _ in range(SMOOTH_ROUNDS):
        large += over_cells(measured - cell_means(), cv2.INTER_CUBIC)
        cv2.min(cv2.max(large, floor, dst=large), ceiling, dst=large)
    # Each cell moves towards one of its bounds, by the share that makes its mean exact.
    means = cell_means()
    bound = np.where(means > measured, lowest, highest)
    share = (measured - means) / np.where(bound == means, 1, bound - means)
    large *= over_cells(1 - share)
    large += over_cells(share * bound)
