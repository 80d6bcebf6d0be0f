"""Draws what a screen shows and a camera never does: flat colours, checkerboards and small text."""

import random
import string

import numpy as np

from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels

_LETTERS = 3 * string.ascii_lowercase + string.ascii_uppercase + string.digits + " " * 20


def any_colour() -> tuple[int, ...]:
    """Favours greys, and the faces, edges and corners of the RGB cube, which photos never reach."""
    if random.random() < 0.15:
        return (random.choice((0, 255, random.randrange(256))),) * 3
    extreme = random.choice((0, 0.5, 0.8))
    return tuple(
        random.choice((0, 255)) if random.random() < extreme else random.randrange(256)
        for _ in range(3)
    )


def draw_pattern(side: int, scale: int, grey: bool) -> Pixels:
    """Returns (side, side, 3) of ground truth, in one colour or in two."""
    kind = random.choices((_flat, _checkerboard, _text), (60, 25, 15))[0]
    ink, paper = np.array([any_colour(), any_colour()])
    if kind is not _flat and random.random() < 0.5:
        paper[:] = random.choice((0, 255))
        ink = 255 - paper if random.random() < 0.5 else ink
    colours = (paper + kind(side, scale)[..., None] * (ink - paper)).round().astype(np.uint8)
    return colours[..., [1, 1, 1]] if grey else colours


def _flat(side: int, scale: int) -> Pixels:
    return np.zeros((side, side))


def _checkerboard(side: int, scale: int) -> Pixels:
    """Its cells are whole pixels of the input. It may be stripes, and may fill only a corner."""
    rows, columns = np.indices((side, side)) // (scale * random.choice((1, 1, 1, 2, 2, 3, 4, 8)))
    ink = random.choice((rows + columns, rows + columns, rows + columns, rows, columns)) % 2
    if random.random() < 0.4:
        bottom, right = (scale * random.randint(1, side // scale) for _ in range(2))
        ink[bottom:] = ink[:, right:] = 0
    return ink


def _text(side: int, scale: int) -> Pixels:
    ink = np.zeros((side, side), np.uint8)
    baseline = 0
    while baseline < side:
        height = scale * random.randint(6, 16)
        baseline += round(1.4 * height)
        font = cv2.FONT_HERSHEY_SIMPLEX
        line = "".join(random.choices(_LETTERS, k=side // scale))
        thickness = max(round(height / random.uniform(6, 12)), 1)
        size = cv2.getFontScaleFromHeight(font, height)
        start = (-random.randrange(height), baseline)
        cv2.putText(ink, line, start, font, size, (255,), thickness, cv2.LINE_AA)
    return ink / 255
