"""Makes the standard bicubic inputs, as MATLAB's `imresize` does on 8 or 16 bits."""

import numpy as np
from PIL import Image

from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels


def _cubic(x: Pixels) -> Pixels:
    x = np.abs(x)
    x2 = x * x
    x3 = x * x * x
    return (1.5 * x3 - 2.5 * x2 + 1) * (x <= 1) + (-0.5 * x3 + 2.5 * x2 - 4 * x + 2) * (
        (x > 1) & (x <= 2)
    )


def _shrink_rows(image: Pixels, scale: int) -> Pixels:
    # Positions count from 1 and sums run in MATLAB's order: at x3, ties round by their last bit.
    size = len(image)
    factor = 1 / scale
    centres = np.arange(1, size // scale + 1) / factor + 0.5 * (1 - 1 / factor)
    taps = np.floor(centres - 2 / factor)[:, None] + np.arange(4 * scale + 2)
    weights = factor * _cubic(factor * (centres[:, None] - taps))
    weights /= weights.sum(axis=1, keepdims=True)
    mirrored = np.r_[:size, size - 1 : -1 : -1]
    sources = mirrored[(taps.astype(int) - 1) % (2 * size)]

    total = np.zeros((len(centres), *image.shape[1:]))
    for tap in np.flatnonzero(weights.any(axis=0)):
        total += weights[:, tap, None, None] * image[sources[:, tap]]
    return _rounded(total, image)


def _shrink_quickly(image: Pixels, scale: int) -> Pixels:
    """At x2 and x4 the weights have 12 bits, so float32 sums 8-bit pixels exactly in any order."""
    taps = _cubic((np.arange(4 * scale) - 2 * scale + 0.5) / scale) / scale
    one = np.ones(1)
    first = 3 * scale // 2
    mirror = cv2.BORDER_REFLECT
    down = cv2.sepFilter2D(image, cv2.CV_32F, one, taps, anchor=(0, first), borderType=mirror)
    rows = _rounded(down[::scale], image)
    across = cv2.sepFilter2D(rows, cv2.CV_32F, taps, one, anchor=(first, 0), borderType=mirror)
    return np.atleast_3d(_rounded(across[:, ::scale], image))


def _rounded(values: Pixels, like: Pixels) -> Pixels:
    return np.floor(values + 0.5).clip(0, np.iinfo(like.dtype).max).astype(like.dtype)


def trim(image: Pixels, multiple: int) -> Pixels:
    h, w = image.shape[:2]
    return image[: h - h % multiple, : w - w % multiple]


def downscale(image: Pixels, scale: int) -> Pixels:
    """Reduces (H, W, C) by `scale`. It rounds after each axis, as MATLAB does."""
    image = trim(image, scale)
    if image.dtype == np.uint8 and scale in (2, 4) and image.size:
        return _shrink_quickly(image, scale)
    for _ in range(2):
        image = np.ascontiguousarray(_shrink_rows(image, scale).swapaxes(0, 1))
    return image


def bicubic_upscale(image: Pixels, scale: int) -> Pixels:
    """Returns the bicubic baseline. Pillow's cubic filter is the same as MATLAB's."""
    size = (image.shape[1] * scale, image.shape[0] * scale)
    return pillow_resize(image, size, Image.Resampling.BICUBIC)


def pillow_resize(image: Pixels, size: tuple[int, int], kernel: Image.Resampling) -> Pixels:
    """Unlike OpenCV, Pillow antialiases. It takes 16 bits only as planes of floats."""
    planes = np.moveaxis(image if image.itemsize == 1 else image.astype(np.float32), 2, 0)
    resized = [Image.fromarray(plane).resize(size, kernel) for plane in planes]
    return _rounded(np.dstack(list(map(np.asarray, resized))), image)
