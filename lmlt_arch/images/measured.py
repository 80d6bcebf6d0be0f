"""Tells measured data from photos, by one rule for files, arrays, tensors and video."""

from collections.abc import Iterable

import numpy as np

from lmlt_arch.images.raster import Pixels, Raster

_DIM_LEVEL = 1 / 4  # of white
_BRIGHT_SHARE = 0.01  # of the values of a dim image: its spots and hot pixels


def is_measured(frames: Iterable[Pixels], declared: bool) -> bool:
    """Whether the values must be preserved: their source declares so, or they are dim.

    The frames of a video are decided together, so that a fade to black changes nothing. They are
    read only up to the first that is not dim.
    """
    return declared or all(map(_is_dim, frames))


def _is_dim(pixels: Pixels) -> bool:
    image = Raster(pixels)
    colour = image.colour
    if image.is_cut_out:
        colour = colour[pixels[..., -1] > 0]
        if (colour == colour[0]).all():  # line art in one ink
            return False
    level = colour.dtype.type(_DIM_LEVEL * image.white)  # or every value would become a float
    return bool(np.count_nonzero(colour > level) <= _BRIGHT_SHARE * colour.size)
