"""Decodes TIFF: grey and RGB with tifffile, and the other colour spaces with Pillow."""

from dataclasses import replace
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image
from PIL.ExifTags import Base
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT

from lmlt_arch.images.colour import profile_of_exif, sdr_profile
from lmlt_arch.images.decoders import Decoder, Header
from lmlt_arch.images.decoders.pillow import UNSUPPORTED_VALUES, from_pil, profile_of
from lmlt_arch.images.geo import GEO_TAGS, is_well_formed
from lmlt_arch.images.raster import (
    CENTIMETRE,
    NO_UNIT,
    SIDEWAYS,
    Raster,
    Resolution,
    at_full_range,
    upright,
    with_straight_alpha,
)
from lmlt_arch.images.tags import DESCRIPTIVE, Tags, resolution_in

_COLOURS: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.RGB: 3,
}
_FOR_PILLOW = (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)
_FAX = (2, 3, 4)  # compressions that imagecodecs lacks on Python 3.10
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_MICROSCOPY = {"imagej", "ome", "stk", "lsm", "micromanager", "fluoview", "scanimage", "metaseries"}
# As ImageJ and OME name them.
_PER_INCH = {"inch": 1.0, "cm": 2.54, "mm": 25.4, "nm": 25.4e6}
_PER_INCH |= dict.fromkeys(("micron", "microns", "um", "µm", "\\u00B5m"), 25_400.0)
# The tags that say how pixels are stored, or that are kept.
_KNOWN_TAGS = {*range(254, 285), *range(292, 301), *range(317, 348), *range(512, 533), *DESCRIPTIVE}
_KNOWN_TAGS |= {Base.XMLPacket, Base.IPTCNAA, Base.ExifOffset, Base.InterColorProfile, Base.GPSInfo}


class TiffDecoder(Decoder):
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.tiff: Any = tifffile.TiffFile(file)
        every = _pages(self.tiff)
        if not every:
            raise ValueError("it is cut short, or holds no image")
        full = [page for page in every if not (page.is_reduced or page.is_mask)] or every
        reason = _unsupported_reason(full[0])
        if reason:
            raise ValueError(reason)
        self.pages = [page for page in full if not _unsupported_reason(page)]
        self.unreadable = len(full) - len(self.pages)
        self.previews = len(every) - len(full)
        sdr_profile(full[0].tags.valueof("InterColorProfile"))  # refuses HDR before any work

    def header(self) -> Header:
        first = self.pages[0]
        unread = [f"{self.unreadable} of its pages, of other kinds"] if self.unreadable else []
        bands = max(map(_other_bands, self.pages))
        if bands:
            unread.append(f"{bands} band{'s' if bands > 1 else ''} beside the colours and alpha")
        if self.tiff.is_imagej or self.tiff.is_stk:  # these may list only their first page
            unlisted = self.tiff.series[0].size // first.size - len(self.pages)
            unread += [f"{unlisted} unlisted planes"] if unlisted > 0 else []
        if self.tiff.is_ome:
            unread.append("its OME metadata, except the size of a pixel")
        height, width = self.size(0)[:: -1 if _orientation(first) in SIDEWAYS else 1]
        alpha = any(_alpha_band(page) is not None for page in self.pages)
        deep = any(_bits(page) > 8 for page in self.pages)
        return Header(
            height,
            width,
            alpha,
            frames=len(self.pages),
            unread=tuple(unread),
            deep=deep,
            measured=deep or self._is_scientific(),
        )

    def _is_scientific(self) -> bool:
        """Whether microscopy software wrote the file, or tifffile did from a stack of planes."""
        tiff = self.tiff
        is_stack = len(self.pages) > 1 or self.pages[0].planarconfig == PLANARCONFIG.SEPARATE
        return bool(tiff.flags & _MICROSCOPY) or (tiff.is_shaped and is_stack)

    def size(self, index: int) -> tuple[int, int]:
        return self.pages[index].imagelength, self.pages[index].imagewidth

    def frame(self, index: int) -> Raster:
        page = self.pages[index]
        resolution = None
        if not (self.tiff.is_imagej or self.tiff.is_ome) and "XResolution" in page.tags:
            x, y = page.resolution
            resolution = Resolution.of(x, y, page.resolutionunit, _orientation(page))
        return replace(self._decoded(index), resolution=resolution)

    def still(self) -> Raster:
        return self._decoded(0)

    def _decoded(self, index: int) -> Raster:
        page = self.pages[index]
        if page.photometric in _FOR_PILLOW or page.compression in _FAX:
            image = Image.open(self.file, formats=["TIFF"])
            image.seek(page.index)
            return from_pil(image, profile_of(image))
        colours = _COLOURS[page.photometric]
        alpha = _alpha_band(page)
        bands = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1).reshape(*self.size(index), -1)
        bands = bands[..., :colours] if alpha is None else bands[..., [*range(colours), alpha]]
        pixels = at_full_range(bands, _bits(page))
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            pixels[..., 0] = ~pixels[..., 0]
        # Premultiplied colours never exceed alpha. Deep planes that do are measurements.
        is_premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        if is_premultiplied and (_bits(page) <= 8 or (pixels <= pixels[..., -1:]).all()):
            pixels = with_straight_alpha(pixels)
        profile = sdr_profile(page.tags.valueof("InterColorProfile"))
        if not profile and colours == 3 and Base.ExifOffset in page.tags:
            profile = profile_of_exif(self._exif(page))
        return Raster(upright(pixels, _orientation(page)), profile)

    def _exif(self, page: Any) -> Image.Exif:
        exif = Image.Exif()
        exif.bigtiff = self.tiff.is_bigtiff
        exif.endian = self.tiff.byteorder
        exif.load_from_fp(self.file, page.offset)
        return exif

    def tags(self) -> Tags:
        first = self.pages[0]
        tags = self._descriptive_tags()
        geo = {tag.code: tag.value for tag in first.tags if tag.code in GEO_TAGS}
        if _orientation(first) != 1 or not is_well_formed(geo):  # a turn changes the axes
            geo = {}
        known = _KNOWN_TAGS | geo.keys()
        dropped = [f"its tag {tag.name}" for tag in first.tags if tag.code not in known]
        if self.previews:
            dropped.append("its previews and masks")
        return replace(tags, geo=geo, dropped=tags.dropped + dropped)

    def _stored(self, code: int) -> bytes | None:
        """Returns a tag's value as bytes, whatever type it was written as."""
        tag = self.pages[0].tags.get(code)
        if tag is None:
            return None
        self.file.seek(tag.valueoffset)
        return self.file.read(tag.valuebytecount)

    def _descriptive_tags(self) -> Tags:
        tiff = self.tiff
        first = self.pages[0]
        exif = self._exif(first)
        if tiff.is_imagej or tiff.is_ome or tiff.is_shaped:  # it describes the old pixels
            exif.pop(Base.ImageDescription, None)
        resolution = resolution_in(exif, _orientation(first))
        if tiff.is_ome:
            resolution = _ome_resolution(tiff.ome_metadata, _orientation(first)) or resolution
        imagej = None
        if tiff.is_imagej:
            if resolution and resolution.unit == NO_UNIT:
                per_inch = _PER_INCH.get(tiff.imagej_metadata.get("unit"))
                resolution = replace(resolution, units_per_inch=per_inch)
            if tiff.imagej_metadata.get("images", 1) == len(self.pages):
                imagej = first.description
        tags = Tags.of(exif, resolution, self._stored(Base.XMLPacket), self._stored(Base.IPTCNAA))
        return replace(tags, imagej=imagej)


def _pages(tiff: Any) -> list[Any]:
    by_offset = {}
    for page in tiff.pages:
        if page.offset in by_offset:  # a corrupt file's chain of pages may loop
            break
        by_offset[page.offset] = page.aspage()
    return list(by_offset.values())


def _unsupported_reason(page: Any) -> str | None:
    if page.sampleformat not in (SAMPLEFORMAT.UINT, SAMPLEFORMAT.VOID) or _bits(page) > 16:
        return UNSUPPORTED_VALUES
    if page.photometric not in (*_COLOURS, *_FOR_PILLOW):
        name = getattr(page.photometric, "name", page.photometric)
        return f"its colours are stored as {name}. Export it as grey or RGB."
    if page.imagedepth > 1:
        return "it holds a volume in one page. Save it with a page for each slice."
    return None


def _bits(page: Any) -> int:
    """Returns the bits of a sample. tifffile widens unequal ones, as in RGB 565, to 8."""
    return page.bitspersample if isinstance(page.bitspersample, int) else 8


def _orientation(page: Any) -> int:
    return page.tags.valueof("Orientation", 1)


def _alpha_band(page: Any) -> int | None:
    kinds = page.extrasamples
    if not kinds and (page.photometric, page.samplesperpixel) == (PHOTOMETRIC.RGB, 4):
        return 3  # OpenCV does not declare it
    first_extra = page.samplesperpixel - len(kinds)
    return next((first_extra + i for i, kind in enumerate(kinds) if kind in _ALPHA), None)


def _other_bands(page: Any) -> int:
    colours = _COLOURS.get(page.photometric, page.samplesperpixel - len(page.extrasamples))
    return max(page.samplesperpixel - colours - (_alpha_band(page) is not None), 0)


def _ome_resolution(xml: str, orientation: int) -> Resolution | None:
    image = tifffile.xml2dict(xml)["OME"].get("Image", {})
    pixels = (image[0] if isinstance(image, list) else image).get("Pixels", {})

    def per_centimetre(axis: str) -> float | None:
        size = pixels.get(f"PhysicalSize{axis}")
        unit = pixels.get(f"PhysicalSize{axis}Unit", "µm")
        return _PER_INCH.get(unit, 0) / 2.54 / size if size else None

    return Resolution.of(per_centimetre("X"), per_centimetre("Y"), CENTIMETRE, orientation)
