"""The formats that Pillow opens. Where it would lose bits, imagecodecs supplies the pixels."""

import io
from dataclasses import replace
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import Image, ImageCms
from PIL.ExifTags import Base

from lmlt_arch.images.decoders import Decoder, Header
from lmlt_arch.images.pictures import SIDEWAYS, Picture, Pixels, upright
from lmlt_arch.images.tags import INCH, Resolution, Tags, resolution_in

PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
UNSUPPORTED_VALUES = "32-bit, floating-point and signed values are not supported. Use 8 or 16 bits."


def from_pil(image: Image.Image) -> Picture:
    image.load()  # which turns a TIFF upright by itself
    profile, orientation = image.info.get("icc_profile") or None, orientation_of(image)
    if image.mode.startswith("I;16"):
        return Picture(
            upright(np.asarray(image).astype(np.uint16)[..., None], orientation), profile
        )
    if image.mode in ("I", "F"):
        raise ValueError(UNSUPPORTED_VALUES)
    if image.mode in ("CMYK", "LAB"):
        if profile:  # it describes the inks, so it is used up here
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
        profile = None
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    image = image.convert(mode + "A" if image.has_transparency_data else mode)
    return Picture(upright(np.atleast_3d(np.asarray(image)), orientation), profile)


def orientation_of(image: Image.Image) -> int:
    """PNG's own `getexif` decodes the pixels, to see whether any EXIF follows them."""
    known = "exif" in image.info or image.format != "PNG" or not getattr(image, "tile", None)
    return image.getexif().get(Base.Orientation, 1) if known else 1


class Everyday(Decoder):
    def __init__(self, file: IO[bytes], formats: tuple[str, ...] = PILLOW_FORMATS) -> None:
        self.file = file
        self.image: Any = Image.open(file, formats=formats)
        # An APNG may start with a still, for programs that do not animate.
        self.first = int("default_image" in self.image.info)

    def header(self) -> Header:
        image = self.image
        width, height = image.size[:: -1 if orientation_of(image) in SIDEWAYS else 1]
        # A JPEG's further pictures are previews and gain maps.
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1) - self.first
        plays = image.info.get("loop", 0)
        if image.format == "GIF":  # it counts the repeats, and has no entry for none
            plays = plays + bool(plays) if "loop" in image.info else 1
        unread = ("the low bits of an animation of over 8 bits",) * (frames > 1 and self._deep())
        alpha = image.has_transparency_data
        return Header(height, width, alpha, frames, plays if frames > 1 else None, unread)

    def size(self, index: int) -> tuple[int, int]:
        if index:  # a GIF's canvas may grow
            self.image.seek(index + self.first)
        return self.image.height, self.image.width

    def frame(self, index: int) -> Picture:
        image = self.image
        if not getattr(image, "is_animated", False):
            return self.still()
        image.seek(index + self.first)
        return replace(from_pil(image), duration=image.info.get("duration", 0))

    def still(self) -> Picture:
        if (pixels := self._exact()) is None:
            return from_pil(self.image)
        orientation = self.image.getexif().get(Base.Orientation, 1)
        return Picture(upright(pixels, orientation), self.image.info.get("icc_profile") or None)

    def tags(self) -> Tags:
        exif, info = self.image.getexif(), self.image.info
        orientation = exif.get(Base.Orientation, 1)
        resolution = resolution_in(exif, orientation)
        if "dpi" in info and info.get("jfif_unit", self.image.format in ("PNG", "BMP")):
            across, down = info["dpi"]
            if not (resolution and round(across) == 72):  # what programs write for want of one
                resolution = Resolution.of(across, down, INCH, orientation) or resolution
        return Tags.of(exif, resolution)

    def xmp(self) -> bytes:
        return self.image.info.get("comment" if self.image.format == "GIF" else "xmp") or b""

    def _deep(self) -> bool:
        return self.image.format == "PNG" and ";16" in str(self.image.png.im_rawmode)

    def _exact(self) -> Pixels | None:
        """Pillow keeps 16 bits only of plain grey, and misses a colour key at any depth but 8."""
        keyed = "transparency" in self.image.info and self.image.mode != "P"
        if self.image.format == "PNG" and (keyed or self._deep()):
            return np.atleast_3d(imagecodecs.png_decode(self._content()))
        return None

    def _content(self) -> bytes:
        self.file.seek(0)
        return self.file.read()
