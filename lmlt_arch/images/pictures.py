"""The one form that every image takes here."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[Any]


def as_rgb(pixels: Pixels) -> Pixels:
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)


def is_grey(pixels: Pixels) -> bool:
    """Of one channel, or of three that are equal."""
    return bool((pixels[..., 1:] == pixels[..., :1]).all())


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

    def opaque(self) -> Pixels:
        """Grey or RGB at the same depth, with transparent parts laid over white."""
        colour = self.pixels[..., :-1] if self.has_alpha else self.pixels
        if self.transparent:
            cover = self.pixels[..., -1:] / self.white
            colour = (colour * cover + self.white * (1 - cover)).round().astype(colour.dtype)
        return colour

    def rgb(self) -> Pixels:
        return as_rgb(self.opaque())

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
