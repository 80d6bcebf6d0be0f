"""The white level of 16-bit files, which often hold only the 10, 12 or 14 bits of a sensor."""

import numpy as np

from lmlt_arch.images.raster import Pixels

FULL_RANGE = 65_535
OVERSHOOT = 1.25  # by which a bicubic reduction may pass the white of its ground truth
_WHITE_LEVELS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))


def white_level_for(brightest: float, expected: int | None = None) -> int:
    """Returns `expected` if it roughly holds this value, or else the lowest level that does."""
    if expected and brightest <= expected * OVERSHOOT:
        return expected
    return next(level for level in _WHITE_LEVELS if brightest <= level)


def at_white_level(pixels: Pixels, white_level: int | None = None) -> Pixels:
    """Stretches 16-bit values so that white becomes 65,535. By default, white is found in them."""
    if pixels.itemsize == 1:
        return pixels
    white_level = white_level or white_level_for(pixels.max(initial=0))
    if white_level == FULL_RANGE:
        return pixels
    return (pixels * (FULL_RANGE / white_level)).round().clip(0, FULL_RANGE).astype(np.uint16)
