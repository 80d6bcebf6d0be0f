"""The metadata of an image file: EXIF, XMP, IPTC, text and resolution."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image
from PIL.ExifTags import IFD, Base

from lmlt_arch.images.exif import Entries, exif_bytes, writable
from lmlt_arch.images.formats import Format
from lmlt_arch.images.geo import GeoTags, resized_geo
from lmlt_arch.images.raster import INCH, NO_UNIT, Resolution
from lmlt_arch.images.xmp import kept_xmp, panorama_xmp, resized_xmp

# The rest of the first directory describes how the old file stored its pixels.
DESCRIPTIVE = (
    Base.ImageDescription,
    Base.DocumentName,
    Base.Make,
    Base.Model,
    Base.Software,
    Base.DateTime,
    Base.Artist,
    Base.HostComputer,
    Base.Copyright,
    Base.Rating,
    Base.RatingPercent,
    Base.XPTitle,
    Base.XPComment,
    Base.XPAuthor,
    Base.XPKeywords,
    Base.XPSubject,
    Base.DateTimeOriginal,
)
# These point into the old file or the old pixels. 0x9214 is SubjectArea. Maker notes may even hold
# the image as it was before a crop.
_OUTDATED = (IFD.Interop, IFD.MakerNote, Base.SubjectLocation, 0x9214)
_SENSOR_RESOLUTION = (Base.FocalPlaneXResolution, Base.FocalPlaneYResolution)
_JPEG_SEGMENT = 65_500  # bytes, beside its own header
_IPTC_RIGHTS = {Base.Artist: 80, Base.Copyright: 116}  # numbers in its second record


@dataclass(frozen=True)
class Tags:
    general: Entries = field(default_factory=dict)
    capture: Entries = field(default_factory=dict)
    location: Entries = field(default_factory=dict)
    resolution: Resolution | None = None
    imagej: str | None = None  # its description of a TIFF: the unit, and what the pages are
    xmp: bytes = b""
    iptc: bytes = b""
    text: dict[str, str] = field(default_factory=dict)  # a PNG's entries, or a "Comment"
    geo: GeoTags = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)  # what else the file said, in words

    @classmethod
    def of(
        cls,
        exif: Image.Exif,
        resolution: Resolution | None,
        xmp: bytes | None = None,
        iptc: bytes | None = None,
    ) -> "Tags":
        xmp, dropped = kept_xmp(xmp if isinstance(xmp, bytes) else b"")
        if IFD.MakerNote in exif.get_ifd(IFD.Exif):
            dropped.append("its maker notes")
        if Base.JpegIFOffset in exif.get_ifd(IFD.IFD1):
            dropped.append("its thumbnail")
        general: Entries = {tag: exif[tag] for tag in DESCRIPTIVE if tag in exif}
        capture = {tag: v for tag, v in exif.get_ifd(IFD.Exif).items() if tag not in _OUTDATED}
        return cls(
            writable(general),
            writable(capture, IFD.Exif),
            writable(exif.get_ifd(IFD.GPSInfo), IFD.GPSInfo),
            resolution,
            xmp=xmp,
            iptc=iptc or b"",
            dropped=dropped,
        )

    def stripped(self) -> "Tags":
        """Returns only the tags that tell a viewer to show the image as a panorama."""
        return Tags(xmp=panorama_xmp(self.xmp))

    def limited_to(self, format_: Format) -> "Tags":
        """Returns the tags that this format can hold, and adds the others to `dropped`."""
        room = _JPEG_SEGMENT if format_.name == "JPEG" else float("inf")
        text = {
            key: value
            for key, value in self.text.items()
            if format_.name == "PNG"
            or (format_.name in ("JPEG", "GIF") and key == "Comment" and len(value.encode()) < room)
        }
        kept = replace(
            self,
            xmp=self.xmp if format_.exif and len(self.xmp) < room else b"",
            iptc=self.iptc if format_.name in ("JPEG", "TIFF") and len(self.iptc) < room else b"",
            text=text,
            geo=self.geo if format_.name == "TIFF" else {},
        )
        lost = {
            "EXIF": not format_.exif and (self.general or self.directories),
            "XMP": kept.xmp != self.xmp,
            "IPTC record": kept.iptc != self.iptc,
            "georeferencing": kept.geo != self.geo,
            "ImageJ description": self.imagej and format_.name != "TIFF",
            "resolution": self.resolution and self.resolution.dpi and format_.name == "GIF",
            **{f"text {key!r}": key not in text for key in self.text},
        }
        names = [name for name, is_lost in lost.items() if is_lost]
        if not names:
            return kept
        loss = f"its {' and '.join(names)}, which {format_.name} cannot hold"
        return replace(kept, general=self._rights() | self.general, dropped=[*self.dropped, loss])

    def _rights(self) -> Entries:
        """Returns the author and the copyright of the IPTC record or the text, as EXIF entries."""
        stated = {Base.Artist: self.text.get("Author"), Base.Copyright: self.text.get("Copyright")}
        rights = {tag: value.encode() for tag, value in stated.items() if value}
        for tag, number in _IPTC_RIGHTS.items():
            start = re.search(b"\x1c\x02%c(..)" % number, self.iptc, re.DOTALL)
            if start:
                rights[tag] = self.iptc[start.end() :][: int.from_bytes(start[1], "big")]
        return writable({tag: value.decode("latin-1") for tag, value in rights.items()})

    def resized(self, old: tuple[int, int], new: tuple[int, int]) -> "Tags":
        """Returns the tags that keep the print size after resizing. Sizes are (height, width)."""
        across = new[1] / old[1]
        down = new[0] / old[0]
        capture = dict(self.capture)
        resolution = self.resolution
        for tag, side in zip((Base.ExifImageHeight, Base.ExifImageWidth), new, strict=True):
            if tag in capture:
                capture[tag] = side
        for key in capture.keys() & _SENSOR_RESOLUTION:
            with suppress(TypeError, ValueError):
                capture[key] = float(capture[key]) * across
        if resolution:
            resolution = resolution.resized(old, new)
        xmp = resized_xmp(self.xmp, across, down)
        geo = resized_geo(self.geo, across, down)
        return replace(self, capture=capture, resolution=resolution, xmp=xmp, geo=geo)

    @property
    def directories(self) -> dict[int, Entries]:
        both = {IFD.Exif: self.capture, IFD.GPSInfo: self.location}
        return {int(tag): entries for tag, entries in both.items() if entries}

    def exif(self) -> bytes:
        """Encodes the EXIF block. It is empty if there is nothing to record."""
        entries = dict(self.general)
        size = self.resolution
        if size and size.dpi:
            x, y, unit = (*size.dpi, INCH) if size.unit == NO_UNIT else (size.x, size.y, size.unit)
            entries |= {Base.XResolution: x, Base.YResolution: y, Base.ResolutionUnit: unit}
        return exif_bytes(entries, self.directories) if entries or self.directories else b""


def resolution_in(exif: Mapping[int, Any], orientation: int) -> Resolution | None:
    x = exif.get(Base.XResolution)
    y = exif.get(Base.YResolution)
    return Resolution.of(x, y, exif.get(Base.ResolutionUnit, INCH), orientation)
