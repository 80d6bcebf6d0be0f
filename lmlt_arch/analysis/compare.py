"""The usual qualitative figure: a full image with a box, and enlarged crops with their scores."""

import math
from dataclasses import dataclass
from typing import Any

from lmlt_arch.analysis.figures import Patch, new_figure, show
from lmlt_arch.images.pictures import Pixels

CROP_INCHES, CAPTION_INCHES = 1.6, 0.42


@dataclass(frozen=True)
class Result:
    label: str
    pixels: Pixels
    psnr: float
    ssim: float


def draw(truth: Pixels, title: str, patch: Patch, results: list[Result]) -> Any:
    crops = [(r.pixels, f"{r.label}\n{r.psnr:.2f} dB / {r.ssim:.4f}") for r in results]
    crops.append((truth, "Ground truth\nPSNR / SSIM"))
    rows = 1 if len(crops) < 4 else 2
    columns = math.ceil(len(crops) / rows)
    tall = rows * (CROP_INCHES + CAPTION_INCHES) - CAPTION_INCHES
    wide = tall * min(max(truth.shape[1] / truth.shape[0], 0.5), 2)

    # Placed in inches, so that the full image lines up with the crops beside it.
    pitch = CROP_INCHES + 0.08
    width, height = wide + columns * pitch, tall + CAPTION_INCHES
    figure = new_figure(width, height)
    figure.set_layout_engine("none")

    def place(left: float, top: float, w: float, h: float) -> Any:
        return figure.add_axes((left / width, 1 - (top + h) / height, w / width, h / height))

    whole = place(0, 0, wide, tall)
    show(whole, truth, title)
    patch.outline(whole)
    for index, (pixels, caption) in enumerate(crops):
        row, column = divmod(index, columns)
        top = row * (CROP_INCHES + CAPTION_INCHES)
        axes = place(wide + 0.08 + column * pitch, top, CROP_INCHES, CROP_INCHES)
        show(axes, pixels[patch.slices], caption, interpolation="nearest")
        axes.xaxis.label.set_size(min(9, 190 / max(map(len, caption.splitlines()))))
    return figure
