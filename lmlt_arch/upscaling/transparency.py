"""Prepares the colours of a transparent image for a network, and bounds its upscaled alpha."""

import numpy as np

from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels, Raster

# Resizing leaves a faint ring of alpha around an outline, in arbitrary colours.
_FAINT = 1 / 12  # of the strongest alpha nearby
_NEARBY = np.ones((7, 7), np.uint8)
_NEIGHBOURS = np.ones((3, 3), np.uint8)


def visible(alpha: Pixels) -> Pixels:
    """Marks the pixels of (H, W) whose colour counts. An even veil counts, however thin."""
    alpha = alpha.astype(np.float32)
    return np.asarray(alpha > _FAINT * cv2.dilate(alpha, _NEARBY))


def fill_transparent(pixels: Pixels) -> Pixels:
    """Returns the colour channels, with each hidden pixel in the nearest visible colour.

    A hidden pixel's own colour is often black, and would leak into its neighbours.
    """
    colour = Raster(pixels).colour
    shown = visible(pixels[..., -1])
    if shown.all() or not shown.any():
        return colour
    _, labels = cv2.distanceTransformWithLabels(
        (~shown).astype(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return colour[shown].take(labels.astype(np.intp) - 1, axis=0)  # labels count in reading order


def bound_alpha(large: Pixels, alpha: Pixels) -> None:
    """Keeps (H, W) in place near the input's alpha, and exactly at it where that is even.

    So a network's grain makes no holes and no haze. It may pass the range of a pixel's neighbours
    by that range again, since a thin line grows more opaque as it sharpens.
    """
    values = alpha.astype(np.float32)
    lowest = cv2.erode(values, _NEIGHBOURS)
    highest = cv2.dilate(values, _NEIGHBOURS)
    white = Raster(alpha).white
    floor = (2 * lowest - highest).clip(0, white).astype(large.dtype)
    ceiling = (2 * highest - lowest).clip(0, white).astype(large.dtype)
    scale = len(large) // len(alpha)
    for row, column in np.ndindex(scale, scale):  # bounds at full size would be large
        phase = large[row::scale, column::scale]
        phase.clip(floor, ceiling, out=phase)
