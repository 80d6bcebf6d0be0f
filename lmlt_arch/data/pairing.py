"""Finds the input of each ground-truth image, and checks that the two show the same thing."""

import itertools
import os

import numpy as np

from lmlt_arch.common.errors import UserError, first_few
from lmlt_arch.data.readers import LmdbReader, Reader
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels

SIDE, REACH = 192, 6  # in input pixels: how much is compared, and the largest shift tried
FLAT = 0.03  # a standard deviation, of 1
ALIKE = 0.7  # a correlation
BETTER = 3  # times less unexplained variance
ANOTHER_IMAGE = "another image"


def pair_up(gt_reader: Reader, keys: list[str], inputs: Reader, template: str) -> list[str]:
    """Returns the key of the input for each of these keys. In two LMDBs the keys are equal."""
    if not keys:
        raise UserError(f"There are no images in {gt_reader.root}.")
    by_key = isinstance(gt_reader, LmdbReader) and isinstance(inputs, LmdbReader)
    wanted = {
        key: ("{}" if by_key else template).replace("{}", gt_reader.stem(key)) for key in keys
    }
    names = inputs.keys()
    by_stem, present = {inputs.stem(name): name for name in names}, set(names)
    if lonely := [key for key in keys if wanted[key] not in by_stem]:
        hint = "" if by_key else f" filename_tmpl '{template}' asks for {wanted[lonely[0]]}.*"
        hint += f"; the folder starts with {names[0]}." if names and not by_key else ""
        raise UserError(f"{inputs.root} has no input for {first_few(lonely)}.{hint}")
    same_kind = {key: wanted[key] + os.path.splitext(key)[1] for key in keys}
    return [
        same_kind[key] if same_kind[key] in present and not by_key else by_stem[wanted[key]]
        for key in keys
    ]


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
