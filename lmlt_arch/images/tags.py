"""What a file says about its picture: EXIF, and the size of a pixel."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image
from PIL.ExifTags import IFD, Base

from lmlt_arch.images.exif import Entries, exif_bytes, writable
from lmlt_arch.images.pictures import SIDEWAYS

NO_UNIT, INCH, CENTIMETRE = 1, 2, 3  # as ResolutionUnit has them
UNITS_PER_INCH = {INCH: 1.0, CENTIMETRE: 2.54}

# The rest of the first directory describes how the old file stored its pixels.
_DESCRIPTIVE = (
    *(Base.ImageDescription, Base.DocumentName, Base.Make, Base.Model, Base.Software),
    *(Base.DateTime, Base.Artist, Base.HostComputer, Base.Copyright, Base.Rating),
    *(Base.RatingPercent, Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords),
    *(Base.XPSubject, Base.DateTimeOriginal),
)
# These point into the old file or the old pixels. 0x9214 is SubjectArea.
_OUTDATED = (IFD.Interop, Base.SubjectLocation, 0x9214)
_SENSOR_RESOLUTION = (Base.FocalPlaneXResolution, Base.FocalPlaneYResolution)
_FINEST = 2**28  # pixels to the unit: enlarged, it must still fit 32 bits
_JPEG_SEGMENT = 65_533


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
        """Each starts with a height and a width."""
        return replace(self, x=self.x * new[1] / old[1], y=self.y * new[0] / old[0])

    @property
    def dpi(self) -> tuple[float, float] | None:
        factor = self.units_per_inch
        return (self.x * factor, self.y * factor) if factor else None


@dataclass(frozen=True)
class Tags:
    general: Entries = field(default_factory=dict)
    capture: Entries = field(default_factory=dict)
    location: Entries = field(default_factory=dict)
    resolution: Resolution | None = None
    imagej: str | None = None  # its description of a TIFF: the unit, and what the pages are

    @classmethod
    def of(cls, exif: Image.Exif, resolution: Resolution | None) -> "Tags":
        general: Entries = {tag: exif[tag] for tag in _DESCRIPTIVE if tag in exif}
        capture = {tag: v for tag, v in exif.get_ifd(IFD.Exif).items() if tag not in _OUTDATED}
        return cls(
            writable(general),
            writable(capture, IFD.Exif),
            writable(exif.get_ifd(IFD.GPSInfo), IFD.GPSInfo),
            resolution,
        )

    def resized(self, old: tuple[int, int], new: tuple[int, int]) -> "Tags":
        """For the same print size. Sizes are (height, width)."""
        across = new[1] / old[1]
        capture, resolution = dict(self.capture), self.resolution
        for tag, side in zip((Base.ExifImageHeight, Base.ExifImageWidth), new, strict=True):
            if tag in capture:
                capture[tag] = side
        for key in capture.keys() & _SENSOR_RESOLUTION:
            with suppress(TypeError, ValueError):
                capture[key] = float(capture[key]) * across
        if resolution:
            resolution = resolution.resized(old, new)
        return replace(self, capture=capture, resolution=resolution)

    @property
    def directories(self) -> dict[int, Entries]:
        both = {IFD.Exif: self.capture, IFD.GPSInfo: self.location}
        return {int(tag): entries for tag, entries in both.items() if entries}

    def exif(self) -> bytes:
        """Empty if there is nothing to say."""
        entries = dict(self.general)
        if (size := self.resolution) and (dpi := size.dpi):
            x, y, unit = (*dpi, INCH) if size.unit == NO_UNIT else (size.x, size.y, size.unit)
            entries |= {Base.XResolution: x, Base.YResolution: y, Base.ResolutionUnit: unit}
        content = exif_bytes(entries, self.directories) if entries or self.directories else b""
        if len(content) > _JPEG_SEGMENT and IFD.MakerNote in self.capture:
            rest = {tag: value for tag, value in self.capture.items() if tag != IFD.MakerNote}
            return replace(self, capture=rest).exif()
        return content


def resolution_in(exif: Mapping[int, Any], orientation: int) -> Resolution | None:
    x, y = exif.get(Base.XResolution), exif.get(Base.YResolution)
    return Resolution.of(x, y, exif.get(Base.ResolutionUnit, INCH), orientation)
