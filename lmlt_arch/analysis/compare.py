"""Draws the usual qualitative figure: full images with a box, and crops with their captions."""

import math
from dataclasses import dataclass
from typing import Any

from lmlt_arch.analysis.figures import DPI, Patch, new_figure, show, visible
from lmlt_arch.images.raster import Pixels

CROP_INCHES = 1.6
CROP_PIXELS = round(CROP_INCHES * DPI)  # a patch of this size is shown pixel for pixel
CAPTION_INCHES = 0.42
GAP_INCHES = 0.08


@dataclass(frozen=True)
class Comparison:
    title: str
    image: Pixels
    patch: Patch
    crops: list[tuple[str, Pixels]]  # with their captions
    scale: int = 1  # of the patch's pixels to those of the image


def draw(comparisons: list[Comparison]) -> Any:
    """Draws the comparisons one below the other."""
    count = len(comparisons[0].crops)
    rows = 1 if count < 4 else 2
    columns = math.ceil(count / rows)
    line = CROP_INCHES + CAPTION_INCHES
    pitch = CROP_INCHES + GAP_INCHES
    tall = rows * line - CAPTION_INCHES
    aspect = max(each.image.shape[1] / each.image.shape[0] for each in comparisons)
    wide = tall * min(max(aspect, 0.5), 2)

    # Placed in inches, so that each full image lines up with the crops beside it.
    width = wide + columns * pitch
    height = len(comparisons) * rows * line
    figure = new_figure(width, height)
    figure.set_layout_engine("none")

    def place(left: float, top: float, w: float, h: float) -> Any:
        return figure.add_axes((left / width, 1 - (top + h) / height, w / width, h / height))

    for band, each in enumerate(comparisons):
        whole = place(0, band * rows * line, wide, tall)
        show(whole, visible(each.image), each.title)
        each.patch.outline(whole, each.scale)
        for index, (caption, pixels) in enumerate(each.crops):
            row, column = divmod(index, columns)
            corner = wide + GAP_INCHES + column * pitch, (band * rows + row) * line
            axes = place(*corner, CROP_INCHES, CROP_INCHES)
            show(axes, visible(pixels, each.image), caption, interpolation="nearest")
            axes.xaxis.label.set_size(min(9, 190 / max(map(len, caption.splitlines()))))
    return figure
