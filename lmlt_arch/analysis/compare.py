"""Draws the usual qualitative figure: full images with a box, and crops with their scores."""

import math
from dataclasses import dataclass
from typing import Any

from lmlt_arch.analysis.figures import Patch, new_figure, show, visible
from lmlt_arch.images.raster import Pixels

CROP_INCHES = 1.6
CAPTION_INCHES = 0.42
GAP_INCHES = 0.08


@dataclass(frozen=True)
class Result:
    label: str
    crop: Pixels
    psnr: float
    ssim: float


@dataclass(frozen=True)
class Comparison:
    title: str
    gt: Pixels
    patch: Patch
    results: list[Result]


def draw(comparisons: list[Comparison]) -> Any:
    """Draws the comparisons one below the other."""
    count = len(comparisons[0].results) + 1
    rows = 1 if count < 4 else 2
    columns = math.ceil(count / rows)
    line = CROP_INCHES + CAPTION_INCHES
    pitch = CROP_INCHES + GAP_INCHES
    tall = rows * line - CAPTION_INCHES
    aspect = max(each.gt.shape[1] / each.gt.shape[0] for each in comparisons)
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
        show(whole, visible(each.gt), each.title)
        each.patch.outline(whole)
        crops = [(r.crop, f"{r.label}\n{r.psnr:.2f} dB / {r.ssim:.4f}") for r in each.results]
        crops.append((each.gt[each.patch.slices], "Ground truth\nPSNR / SSIM"))
        for index, (pixels, caption) in enumerate(crops):
            row, column = divmod(index, columns)
            corner = wide + GAP_INCHES + column * pitch, (band * rows + row) * line
            axes = place(*corner, CROP_INCHES, CROP_INCHES)
            show(axes, visible(pixels, each.gt), caption, interpolation="nearest")
            axes.xaxis.label.set_size(min(9, 190 / max(map(len, caption.splitlines()))))
    return figure
