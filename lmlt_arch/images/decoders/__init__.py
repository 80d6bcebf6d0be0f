"""The libraries that decode each format, behind one interface."""

from dataclasses import dataclass
from typing import Protocol

from lmlt_arch.images.raster import Raster
from lmlt_arch.images.tags import Tags


@dataclass(frozen=True)
class Header:
    height: int  # once it is upright
    width: int
    alpha: bool
    frames: int = 1
    plays: int | None = None  # how often an animation runs, with 0 for ever. None for pages
    unread: tuple[str, ...] = ()  # what else the file holds, in words
    deep: bool = False  # whether it has more than 8 bits
    measured: bool = False  # whether it is a deep PNG or TIFF, or a scientific program's TIFF
    lossless_webp: bool = False

    @property
    def has_further_images(self) -> bool:
        return self.frames > 1 or bool(self.unread)


class Decoder(Protocol):
    def header(self) -> Header: ...

    def size(self, index: int) -> tuple[int, int]:
        """Returns a frame's height and width, perhaps before it is turned upright."""

    def frame(self, index: int) -> Raster: ...

    def still(self) -> Raster:
        """Returns what a viewer without animation or pages would show."""
        return self.frame(0)

    def tags(self) -> Tags: ...
