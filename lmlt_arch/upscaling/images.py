"""Upscales a user's image so that grey stays grey, and measured values keep their meaning.

The networks know well-exposed photos, so they take a dim image for black and a bright pixel for
noise. Measured data is therefore stretched over their range. The result is then corrected until
the pixels that come from each input pixel have its value as their mean.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from lmlt_arch.engine.canvas import Progress
from lmlt_arch.images.depth import FULL_RANGE, white_level_for
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels, Raster, is_grey
from lmlt_arch.upscaling.pixels import upscale_pixels
from lmlt_arch.upscaling.transparency import fill_transparent, visible
from lmlt_arch.weights.input_range import input_range_of

Upscale = Callable[[Pixels], Pixels]
Limits = tuple[float, float]  # the lowest and the highest value of a result

HEADROOM = 1 / 8  # of the data's range at each end, for the overshoot at edges
SMOOTH_ROUNDS = 3  # they leave so little to the exact correction that it shows no blocks
BAND = 128  # input rows
MARGIN = 2 * SMOOTH_ROUNDS + 2  # each round reaches two rows further


def upscale_image(
    model: nn.Module,
    pixels: Pixels,
    ensemble: bool = False,
    progress: Progress | None = None,
    measured: bool = False,
    white_level: int | None = None,
) -> Pixels:
    """Upscales (H, W, 1 to 4), and keeps its channels and type."""
    channels = pixels.shape[2]
    if channels > 2 and is_grey(Raster(pixels).colour):  # the network would add colour fringes
        grey = pixels[..., [0, 3][: channels - 2]]
        result = upscale_image(
            model,
            grey,
            ensemble=ensemble,
            progress=progress,
            measured=measured,
            white_level=white_level,
        )
        return result.take([0, 0, 0, 1][:channels], axis=2)

    def network(values: Pixels) -> Pixels:
        return upscale_pixels(model, values, ensemble, progress)

    if not measured:
        return _as_they_are(network, pixels)
    white_level = white_level_of(model, white_level)

    def upscale_colour(colour: Pixels) -> Pixels:
        if white_level is None:
            return _stretched_and_corrected(network, colour)
        if colour.dtype == np.uint16:
            return _at_white_level(network, colour, white_level)
        return _as_they_are(network, colour)

    if Raster(pixels).has_alpha:
        return _with_measured_alpha(network, upscale_colour, pixels)
    return upscale_colour(pixels)


def white_level_of(model: nn.Module, given: int | None) -> int | None:
    """Returns the white level that applies. Without one, measured data is corrected."""
    return given or input_range_of(model).white_level


def _with_measured_alpha(network: Upscale, upscale_colour: Upscale, pixels: Pixels) -> Pixels:
    """Keeps the values under alpha, and alpha's own, since it may be one more measured plane."""
    image = Raster(pixels)
    colour = upscale_colour(image.colour)
    scale = len(colour) // len(pixels)
    alpha = pixels[..., -1:]
    large_alpha = alpha.repeat(scale, axis=0).repeat(scale, axis=1)
    if image.is_cut_out and not alpha.all():
        # What is visible must get no fringe from the colours that are hidden beside it.
        shown = visible(pixels[..., -1]).repeat(scale, axis=0).repeat(scale, axis=1)
        np.copyto(colour, upscale_colour(fill_transparent(pixels)), where=shown[..., None])
    if scale > 1 and alpha.min() < alpha.max():
        large_alpha = _stretched_and_corrected(network, alpha)
    return np.concatenate([colour, large_alpha], axis=2)


def _as_they_are(network: Upscale, pixels: Pixels) -> Pixels:
    if pixels.dtype.kind != "f":
        return network(pixels)
    inside = pixels.clip(0, 1)
    return _with_excess(network(inside), pixels - inside)


def _at_white_level(network: Upscale, colour: Pixels, white_level: int) -> Pixels:
    white = white_level_for(_usual_peak(colour), white_level)
    result = network(_stretched(colour, 0, white))
    levels = _stored(np.linspace(0, white, FULL_RANGE + 1), colour.dtype)
    for channel in range(colour.shape[2]):
        result[..., channel] = levels[result[..., channel]]
    return _with_excess(result, colour - colour.clip(0, white))


def _with_excess(result: Pixels, excess: Pixels) -> Pixels:
    """Adds in place, by interpolation, the part of each value that was past the network's range."""
    for channel in range(excess.shape[2]):
        if excess[..., channel].any():
            small = excess[..., channel].astype(np.float32)
            large = cv2.resize(small, result.shape[1::-1], interpolation=cv2.INTER_CUBIC)
            _correct(large, small, (min(small.min(), 0), max(small.max(), 0)))
            large += result[..., channel]
            result[..., channel] = _stored(large, result.dtype)
    return result


def _stretched_and_corrected(network: Upscale, colour: Pixels) -> Pixels:
    darkest = float(colour.min())
    brightest = float(colour.max())
    limits = min(darkest, 0), max(brightest, Raster(colour).white)
    one_level = 1 / FULL_RANGE if colour.dtype.kind == "f" else 1
    # The correction restores a few hot pixels. The rest should not be left black for them.
    brightest = min(brightest, darkest + 16 * (_usual_peak(colour) - darkest + one_level))
    headroom = max(brightest - darkest, one_level) * HEADROOM
    black = darkest - headroom
    white = brightest + headroom
    guess = network(_stretched(colour, black, white))
    levels = np.linspace(black, white, FULL_RANGE + 1, dtype=np.float32)
    result = guess if colour.dtype == guess.dtype else np.empty(guess.shape, colour.dtype)
    for channel in range(colour.shape[2]):
        plane = result[..., channel]
        if len(guess) > len(colour):
            _correct_in_bands(plane, guess[..., channel], levels, colour[..., channel], limits)
        else:  # at a scale of 1, the correction would give the input back
            plane[:] = _stored(levels.clip(*limits), plane.dtype)[guess[..., channel]]
    return result


def _usual_peak(colour: Pixels) -> float:
    """Returns the value that only spots and hot pixels exceed."""
    return float(np.percentile(colour[::3, ::3].astype(np.float32), 99))


def _stretched(colour: Pixels, black: float, white: float) -> Pixels:
    """Maps the values from `black` to `white` onto the whole range of uint16."""
    values = (colour - np.float32(black)) * (FULL_RANGE / (white - black))
    return _stored(values, np.dtype(np.uint16))


def _stored(values: Pixels, dtype: np.dtype[Any]) -> Pixels:
    if dtype.kind != "f":
        values = values.round().clip(0, np.iinfo(dtype).max)
    return values.astype(dtype)


def _correct_in_bands(
    result: Pixels, guess: Pixels, levels: Pixels, measured: Pixels, limits: Limits
) -> None:
    """Fills `result`, which may be `guess` itself. `levels` maps the guess to the data's values."""
    scale = len(guess) // len(measured)
    finished = None
    for top in range(0, len(measured), BAND):
        first = max(top - MARGIN, 0)
        end = top + BAND + MARGIN
        band = levels[guess[first * scale : end * scale]]
        if finished is not None:  # only now, since this band's margin reads those rows
            result[(top - BAND) * scale : top * scale] = finished
        _correct(band, measured[first:end].astype(np.float32), limits)
        finished = _stored(band[(top - first) * scale :][: BAND * scale], result.dtype)
    result[top * scale :] = finished


def _correct(large: Pixels, measured: Pixels, limits: Limits) -> None:
    """Back-projects in place, and keeps each cell near the values around its input pixel."""

    def cell_means() -> Pixels:
        return cv2.resize(large, measured.shape[::-1], interpolation=cv2.INTER_AREA)

    def over_cells(values: Pixels, method: int = cv2.INTER_NEAREST_EXACT) -> Pixels:
        return cv2.resize(values, large.shape[::-1], interpolation=method)

    # A bright spot may peak, but gets no dark ring: the median around it is the background.
    median = cv2.medianBlur(measured, 3)
    around = np.ones((3, 3), np.uint8)
    lowest = (2 * cv2.erode(measured, around) - median).clip(*limits)
    highest = (2 * cv2.dilate(measured, around) - median).clip(*limits)
    floor = over_cells(lowest)
    ceiling = over_cells(highest)
    for _ in range(SMOOTH_ROUNDS):
        large += over_cells(measured - cell_means(), cv2.INTER_CUBIC)
        cv2.min(cv2.max(large, floor, dst=large), ceiling, dst=large)
    # Each cell moves towards one of its bounds, by the share that makes its mean exact.
    means = cell_means()
    bound = np.where(means > measured, lowest, highest)
    share = (measured - means) / np.where(bound == means, 1, bound - means)
    large *= over_cells(1 - share)
    large += over_cells(share * bound)
