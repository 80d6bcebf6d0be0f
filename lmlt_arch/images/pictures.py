"""The one form that every image takes here, and finding the files that hold them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import STAGING_PREFIX

Pixels = NDArray[Any]

FORMATS = {"png": "PNG", "jpg": "JPEG", "webp": "WEBP", "bmp": "BMP", "tif": "TIFF"}
SUFFIXES = (*(f".{suffix}" for suffix in FORMATS), ".jpeg", ".tiff")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


@dataclass(frozen=True)
class Picture:
    pixels: Pixels  # (H, W, 1 to 4): grey or RGB, then alpha if any; uint8 or uint16
    profile: bytes | None = None  # ICC

    @property
    def has_alpha(self) -> bool:
        return self.pixels.shape[2] in (2, 4)

    @property
    def white(self) -> int:
        return int(np.iinfo(self.pixels.dtype).max)

    @property
    def transparent(self) -> bool:
        return self.has_alpha and bool((self.pixels[..., -1] < self.white).any())

    def rgb(self) -> Pixels:
        """Three channels at the same depth, with transparent parts laid over white."""
        colour = self.pixels[..., :-1] if self.has_alpha else self.pixels
        if self.transparent:
            cover = self.pixels[..., -1:] / self.white
            colour = (colour * cover + self.white * (1 - cover)).round().astype(colour.dtype)
        return colour if colour.shape[2] == 3 else colour.repeat(3, axis=2)

    def in_8_bits(self) -> "Picture":
        if self.pixels.dtype == np.uint8:
            return self
        return Picture(
            ((self.pixels.astype(np.uint32) + 128) // 257).astype(np.uint8), self.profile
        )

    def to_pil(self) -> Image.Image:
        image = Image.fromarray(self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels)
        if self.profile:
            image.info["icc_profile"] = self.profile
        return image


def is_picture(name: str) -> bool:
    """Hidden files are not: macOS leaves `._photo.png` beside a photo on other file systems."""
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


def find_pictures(source: Path) -> list[Path]:
    """The file itself, or the pictures anywhere under a folder, in a fixed order."""
    if not source.exists():
        raise UserError(f"There is no file or folder {source}.")
    if not source.is_dir():
        return [source] if is_picture(source.name) else []
    found = (path for path in source.rglob("*") if is_picture(path.name) and not path.is_dir())
    return sorted(path for path in found if not path.parent.name.startswith(STAGING_PREFIX))
