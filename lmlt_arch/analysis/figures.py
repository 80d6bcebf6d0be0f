"""Helpers that all figures share."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError, require
from lmlt_arch.common.files import check_outputs, write_atomically

FORMATS = (".png", ".pdf", ".svg", ".jpg")
DPI = 200
ACCENT = "#d62728"


@dataclass(frozen=True)
class Patch:
    """A square of the output, in its pixels."""

    left: int
    top: int
    side: int

    @classmethod
    def within(cls, height: int, width: int, side: int, corner: list[int] | None) -> "Patch":
        left, top = corner or ((width - side) // 2, (height - side) // 2)
        if not (0 <= left <= width - side and 0 <= top <= height - side):
            raise UserError(
                f"A patch of {side}x{side} at x={left}, "
                f"y={top} lies outside the {width}x{height} output."
            )
        return cls(left, top, side)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.side), slice(self.left, self.left + self.side)

    def outline(self, axes: Any, scale: int = 1, colour: str = ACCENT) -> None:
        from matplotlib.patches import Rectangle

        corner = (self.left / scale - 0.5, self.top / scale - 0.5)
        side = self.side / scale
        for shade, width in (("white", 2), (colour, 1)):  # visible on any background
            axes.add_patch(Rectangle(corner, side, side, fill=False, color=shade, linewidth=width))


def check_target(path: Path, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuses a figure's path before the long work starts."""
    require("matplotlib", "figures")
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"{path}: a figure's name must end in one of {', '.join(FORMATS)}.")
    check_outputs([path], force, inputs)


def new_figure(width: float, height: float) -> Any:
    matplotlib = require("matplotlib", "figures")
    # Labels are the user's text, not formulas. Type 42 fonts are what publishers ask for.
    matplotlib.rcParams.update(
        {"font.size": 9, "axes.titlesize": 9, "text.parse_math": False, "pdf.fonttype": 42}
    )
    figure = require("matplotlib.figure", "figures").Figure((width, height), layout="constrained")
    # Without a canvas, each text that is measured would keep an image of the whole figure.
    require("matplotlib.backends.backend_agg", "figures").FigureCanvasAgg(figure)
    return figure


def visible(pixels: Any, like: Any = None) -> Any:
    """Returns 8-bit RGB. For 16 bits, the brightest value of `like` becomes white."""
    if pixels.itemsize > 1:
        brightest = max(int((pixels if like is None else like).max()), 1)
        pixels = (pixels * (255 / brightest)).round().clip(0, 255).astype("uint8")
    return pixels.repeat(3 // pixels.shape[2], axis=2)


def show(axes: Any, image: Any, caption: str = "", **style: Any) -> Any:
    drawn = axes.imshow(image, **{"interpolation": "antialiased"} | style)
    axes.set(xticks=[], yticks=[], xlabel=caption)
    for spine in axes.spines.values():
        spine.set(color="0.75", linewidth=0.5)
    return drawn


def save(figure: Any, path: Path, force: bool) -> None:
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower(), dpi=DPI, bbox_inches="tight")
    write_atomically(path, content.getbuffer(), force)
