"""Whether an input shows what its truth shows, in the same place.

Inputs may be blurred, noisy, compressed or brighter, and a flat pair tells nothing. So only two
things count: a shift that fits far better than none, and a picture that no shift makes alike.
"""

import itertools

import numpy as np

from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels

SIDE, REACH = 192, 6  # in input pixels: how much is compared, and the largest shift tried
FLAT = 0.03  # a standard deviation, of 1
ALIKE = 0.7  # a correlation
BETTER = 3  # times less unexplained variance
ANOTHER_IMAGE = "another image"


def mismatch(gt: Pixels, small: Pixels, scale: int) -> str | None:
    """How the two differ, if they do. Both are (H, W, 3), and of sizes that fit the scale."""
    h, w = (min(side, SIDE) for side in small.shape[:2])
    reach = min(REACH, min(h, w) // 4)
    top, left = (small.shape[0] - h) // 2, (small.shape[1] - w) // 2
    inner = _grey(small[top : top + h, left : left + w])
    big = _grey(gt[top * scale : (top + h) * scale, left * scale : (left + w) * scale])
    # Smoothing both leaves little of noise, and of the difference between ways to shrink.
    inner = cv2.GaussianBlur(inner, (0, 0), 1)[reach : h - reach, reach : w - reach]
    big = cv2.GaussianBlur(cv2.blur(big, (scale, scale), anchor=(0, 0)), (0, 0), scale)
    if reach < 2 or big[::scale, ::scale][reach:-reach, reach:-reach].std() < FLAT:
        return None

    # The correlation at each shift, in truth pixels.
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
