"""Checks that a ground-truth image and its input show the same thing."""

import itertools

import numpy as np

from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels

SIDE, REACH = 192, 6  # in input pixels: how much is compared, and the largest shift tried
FLAT = 0.03  # a standard deviation, of 1
ALIKE = 0.7  # a correlation
BETTER = 3  # times less unexplained variance
ANOTHER_IMAGE = "another image"


def mismatch(gt: Pixels, lq: Pixels, scale: int) -> str | None:
    """Returns how two RGB images differ, or None if they make a pair.

    An input may be blurred, noisy or brighter, and a flat pair tells nothing. So only two things
    count: a shift that fits far better than none, and images that no shift makes alike.
    """
    h, w = (min(side, SIDE) for side in lq.shape[:2])
    reach = min(REACH, min(h, w) // 4)
    top, left = (lq.shape[0] - h) // 2, (lq.shape[1] - w) // 2
    inner = _grey(lq[top : top + h, left : left + w])
    big = _grey(gt[top * scale : (top + h) * scale, left * scale : (left + w) * scale])
    # Smoothing both leaves little of noise, and of the difference between ways to shrink.
    inner = cv2.GaussianBlur(inner, (0, 0), 1)[reach : h - reach, reach : w - reach]
    big = cv2.GaussianBlur(cv2.blur(big, (scale, scale), anchor=(0, 0)), (0, 0), scale)
    if reach < 2 or big[::scale, ::scale][reach:-reach, reach:-reach].std() < FLAT:
        return None

    # The correlation at each shift, in ground-truth pixels.
    fits = np.empty(((2 * reach + 1) * scale,) * 2)
    for y, x in itertools.product(range(scale), repeat=2):
        reduced = big[y::scale, x::scale]
        fits[y::scale, x::scale] = cv2.matchTemplate(reduced, inner, cv2.TM_CCOEFF_NORMED)
    unshifted, best = fits[reach * scale, reach * scale], fits.max()
    if best < ALIKE or inner.std() < FLAT / 20:
        return ANOTHER_IMAGE
    if 1 - unshifted > BETTER * (1 - best) + 2e-4:
        down, across = np.subtract(np.unravel_index(fits.argmax(), fits.shape), reach * scale)
        return f"shifted by about {np.hypot(down, across):.0f} px"
    return None


def _grey(pixels: Pixels) -> Pixels:
    return pixels.mean(2, dtype=np.float32) / np.float32(np.iinfo(pixels.dtype).max)
