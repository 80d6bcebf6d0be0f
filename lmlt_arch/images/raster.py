"""`Raster`, the one form that every decoded image takes here."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[Any]

# EXIF orientation: whether to mirror, and then how many quarter turns to the left.
_ORIENTATIONS = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}
SIDEWAYS = (5, 6, 7, 8)
# The values of ResolutionUnit.
NO_UNIT = 1
INCH = 2
CENTIMETRE = 3

UNITS_PER_INCH = {INCH: 1.0, CENTIMETRE: 2.54}
_FINEST = 2**28  # pixels to the unit: upscaled, it must still fit 32 bits


def upright(pixels: Pixels, orientation: int) -> Pixels:
    mirror, turns = _ORIENTATIONS.get(orientation, (0, 0))
    return np.ascontiguousarray(np.rot90(pixels[:, ::-1] if mirror else pixels, turns))


def at_full_range(values: Pixels, bits: int) -> Pixels:
    """Stretches values of 1 to 16 bits over the range of uint8 or uint16, as (H, W, C)."""
    dtype = np.uint8 if bits <= 8 else np.uint16
    if bits not in (8, 16):
        levels = np.linspace(0, np.iinfo(dtype).max, 2**bits).round().astype(dtype)
        values = levels[values.astype(dtype, copy=False)]
    return np.atleast_3d(values.astype(dtype, copy=False))


def with_straight_alpha(premultiplied: Pixels) -> Pixels:
    colour = premultiplied[..., :-1]
    alpha = premultiplied[..., -1:]
    white = float(np.iinfo(alpha.dtype).max)
    straight = (colour * white / alpha.clip(1)).round().clip(0, white)
    return np.concatenate([straight.astype(alpha.dtype), alpha], axis=2)


def as_rgb(pixels: Pixels) -> Pixels:
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)


def is_grey(pixels: Pixels) -> bool:
    """Whether the image has one channel, or three that are equal."""
    samples = (pixels[::16, ::16], pixels)  # the first settles most photos at once
    return all((each[..., 1:] == each[..., :1]).all() for each in samples)


@dataclass(frozen=True)
class Resolution:
    x: float  # pixels to the unit
    y: float
    unit: int = INCH
    units_per_inch: float | None = 1.0  # ImageJ names its unit elsewhere, and leaves NO_UNIT here

    @classmethod
    def of(cls, x: Any, y: Any, unit: Any, orientation: int) -> "Resolution | None":
        with suppress(TypeError, ValueError, ZeroDivisionError):
            sides = [float(x), float(y)][:: -1 if orientation in SIDEWAYS else 1]
            if unit in (NO_UNIT, INCH, CENTIMETRE) and all(0 < side < _FINEST for side in sides):
                return cls(sides[0], sides[1], int(unit), UNITS_PER_INCH.get(unit))
        return None

    def resized(self, old: tuple[int, ...], new: tuple[int, ...]) -> "Resolution":
        """Returns the resolution after resizing. Both shapes start with a height and a width."""
        return replace(self, x=self.x * new[1] / old[1], y=self.y * new[0] / old[0])

    @property
    def dpi(self) -> tuple[float, float] | None:
        factor = self.units_per_inch
        return (self.x * factor, self.y * factor) if factor else None


@dataclass(frozen=True)
class Raster:
    pixels: Pixels  # (H, W, 1 to 4): grey or RGB, then alpha if any. Files give uint8 or uint16
    profile: bytes | None = None  # ICC
    duration: float = 0  # of an animation's frame, in milliseconds
    resolution: Resolution | None = None  # of a TIFF's page, where it has its own

    @property
    def has_alpha(self) -> bool:
        return self.pixels.shape[2] in (2, 4)

    @property
    def colour(self) -> Pixels:
        """A view of the channels without alpha."""
        return self.pixels[..., :-1] if self.has_alpha else self.pixels

    @property
    def white(self) -> int:
        return 1 if self.pixels.dtype.kind == "f" else int(np.iinfo(self.pixels.dtype).max)

    @property
    def transparent(self) -> bool:
        return self.has_alpha and bool((self.pixels[..., -1] < self.white).any())

    @property
    def is_cut_out(self) -> bool:
        """Whether alpha is opaque in parts only. A plane of measurements is opaque nowhere."""
        return self.transparent and bool((self.pixels[..., -1] >= self.white).any())

    def opaque(self) -> Pixels:
        """Returns grey or RGB at the same depth, with transparent parts laid over white."""
        colour = self.colour
        if self.transparent:
            cover = self.pixels[..., -1:] / self.white
            colour = (colour * cover + self.white * (1 - cover)).round().astype(colour.dtype)
        return colour

    def rgb(self) -> Pixels:
        return as_rgb(self.opaque())

    def in_8_bits(self) -> "Raster":
        if self.pixels.dtype == np.uint8:
            return self
        return replace(self, pixels=((self.pixels.astype(np.uint32) + 128) // 257).astype(np.uint8))

    def to_pil(self) -> Image.Image:
        image = Image.fromarray(self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels)
        if self.profile:
            image.info["icc_profile"] = self.profile
        return image
