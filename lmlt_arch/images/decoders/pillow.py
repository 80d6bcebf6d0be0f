"""Decodes the formats that Pillow opens. Where Pillow would lose bits, imagecodecs steps in."""

import io
import re
from dataclasses import replace
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import Image, ImageCms, PngImagePlugin
from PIL.ExifTags import Base

from lmlt_arch.images import colour
from lmlt_arch.images.decoders import Decoder, Header
from lmlt_arch.images.formats import PNG_SIGNATURE
from lmlt_arch.images.raster import INCH, SIDEWAYS, Pixels, Raster, Resolution, upright
from lmlt_arch.images.tags import Tags, resolution_in

PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
UNSUPPORTED_VALUES = "32-bit, floating-point and signed values are not supported. Use 8 or 16 bits."
# The starts of the JPEG segments that are kept or applied.
_KNOWN_SEGMENTS = (b"JFIF", b"Exif", b"http://ns.adobe.com/xap/", b"ICC_", b"Photoshop", b"Adobe")
_SEGMENT_NAMES = {b"MPF\0": "its further images, such as a preview, gain map or stereo view"}
# Among Photoshop's resources.
_IPTC = 1028
_IPTC_DIGEST = 1061
_RESOLUTION = 1005


def from_pil(image: Image.Image, profile: bytes | None) -> Raster:
    image.load()  # which turns a TIFF upright by itself
    orientation = orientation_of(image)
    if image.mode.startswith("I;16"):
        return Raster(upright(np.asarray(image).astype(np.uint16)[..., None], orientation), profile)
    if image.mode in ("I", "F"):
        raise ValueError(UNSUPPORTED_VALUES)
    if image.mode in ("CMYK", "LAB"):
        if profile:  # it describes the inks, so it is used up here
            source = io.BytesIO(profile)
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
        profile = None
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    image = image.convert(mode + "A" if image.has_transparency_data else mode)
    return Raster(upright(np.atleast_3d(np.asarray(image)), orientation), profile)


def _is_grey(image: Image.Image) -> bool:
    """Whether the file is grey. The mode does not tell: 16-bit grey with alpha opens as RGBA."""
    stored = getattr(getattr(image, "png", None), "im_rawmode", None) or image.mode
    return stored.partition(";")[0] in ("1", "L", "LA", "La", "I")


def profile_of(image: Image.Image) -> bytes | None:
    """Returns the image's ICC profile, or one for the colours that it states in another way."""
    info = image.info
    grey = _is_grey(image)
    profile = colour.sdr_profile(info.get("icc_profile"))
    if profile:
        return profile
    if info.keys() & {"srgb", "gamma", "chromaticity"} and image.format in ("PNG", None):
        return colour.profile_of_png(info, grey)
    is_rgb = not grey and image.mode not in ("CMYK", "LAB")
    return colour.profile_of_exif(image.getexif()) if is_rgb and "exif" in info else None


def _cicp_profile(file: IO[bytes], grey: bool) -> bytes | None:
    """Reads PNG's cICP chunk, which Pillow skips although it overrules all others on colour."""
    file.seek(len(PNG_SIGNATURE))
    chunks = PngImagePlugin.ChunkStream(file)
    while (chunk := chunks.read())[0] not in (b"IDAT", b"IEND"):
        kind, start, length = chunk
        if kind == b"cICP":
            primaries, transfer, _, full_range = file.read(4)
            profile = colour.profile_of_code_points(primaries, transfer, grey)
            if not full_range:
                raise ValueError("its values are in video range. Export it in full range.")
            return profile
        file.seek(start + length + 4)
    return None


def orientation_of(image: Image.Image) -> int:
    """Returns the EXIF orientation. It avoids PNG's `getexif`, which would decode the pixels."""
    known = "exif" in image.info or image.format != "PNG" or not getattr(image, "tile", None)
    return image.getexif().get(Base.Orientation, 1) if known else 1


class PillowDecoder(Decoder):
    def __init__(self, file: IO[bytes], formats: tuple[str, ...] = PILLOW_FORMATS) -> None:
        self.file = file
        self.image: Any = Image.open(file, formats=formats)
        # An APNG may start with a still, for programs that do not animate.
        self.first = int("default_image" in self.image.info)
        self.profile = self._profile()

    def _profile(self) -> bytes | None:
        stated = self.image.format == "PNG" and _cicp_profile(self.file, _is_grey(self.image))
        return stated or profile_of(self.image)

    def header(self) -> Header:
        image = self.image
        width, height = image.size[:: -1 if orientation_of(image) in SIDEWAYS else 1]
        # A JPEG's further images are previews and gain maps.
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1) - self.first
        plays = image.info.get("loop", 0)
        if image.format == "GIF":  # it counts the repeats, and has no entry for none
            plays = plays + bool(plays) if "loop" in image.info else 1
        unread = ("the low bits of a deep animation",) if frames > 1 and self._deep() else ()
        return Header(
            height,
            width,
            image.has_transparency_data,
            frames,
            plays if frames > 1 else None,
            unread=unread,
            deep=self._deep() and frames == 1,
            measured=self._deep() and frames == 1 and image.format == "PNG",
            lossless_webp=image.format == "WEBP" and self._first_webp_coding() == b"L",
        )

    def _first_webp_coding(self) -> bytes | None:
        """Returns b"L" if the WebP's first image is lossless, which Pillow does not tell."""
        chunk = re.search(rb"VP8([L ])", self._content())
        return chunk[1] if chunk else None

    def size(self, index: int) -> tuple[int, int]:
        if index:  # a GIF's canvas may grow
            self.image.seek(index + self.first)
        return self.image.height, self.image.width

    def frame(self, index: int) -> Raster:
        image = self.image
        if not getattr(image, "is_animated", False):
            return self.still()
        image.seek(index + self.first)
        return replace(from_pil(image, self.profile), duration=image.info.get("duration", 0))

    def still(self) -> Raster:
        pixels = self._exact()
        if pixels is None:
            return from_pil(self.image, self.profile)
        orientation = self.image.getexif().get(Base.Orientation, 1)
        return Raster(upright(pixels, orientation), self.profile)

    def tags(self) -> Tags:
        exif = self.image.getexif()
        info = self.image.info
        orientation = exif.get(Base.Orientation, 1)
        resolution = resolution_in(exif, orientation)
        if "dpi" in info and info.get("jfif_unit", self.image.format in ("PNG", "BMP")):
            across, down = info["dpi"]
            if not (resolution and round(across) == 72):  # what programs write for want of one
                resolution = Resolution.of(across, down, INCH, orientation) or resolution
        text = dict(getattr(self.image, "text", {}))  # a PNG's
        comment = info.get("comment")
        if isinstance(comment, bytes):
            text["Comment"] = comment.decode(errors="replace")
        text.pop("XML:com.adobe.xmp", None)
        # These are whole blocks of another format's metadata, with their previews.
        raw = [key for key in text if key.startswith("Raw profile type")]
        text = {key: value for key, value in text.items() if key not in raw}
        resources = info["photoshop"] if isinstance(info.get("photoshop"), dict) else {}
        tags = Tags.of(exif, resolution, info.get("xmp"), resources.get(_IPTC))
        unread = [f"its {key}" for key in raw if not key.endswith("exif")] + self._unread_parts()
        if resources.keys() - {_IPTC, _IPTC_DIGEST, _RESOLUTION}:
            unread.append("Photoshop's resources")
        return replace(tags, text=text, dropped=[*tags.dropped, *dict.fromkeys(unread)])

    def _unread_parts(self) -> list[str]:
        chunks = [chunk[0].decode() for chunk in getattr(self.image, "private_chunks", ())]
        return [f"its {kind} chunk" for kind in chunks] + [
            _SEGMENT_NAMES.get(content[:4], f"its {marker} segment")
            for marker, content in getattr(self.image, "applist", ())
            if marker != "COM" and not content.startswith(_KNOWN_SEGMENTS)
        ]

    def _deep(self) -> bool:
        return self.image.format == "PNG" and ";16" in str(self.image.png.im_rawmode)

    def _exact(self) -> Pixels | None:
        """Returns the pixels where Pillow would lose bits or miss a colour key, or else None."""
        keyed = "transparency" in self.image.info and self.image.mode != "P"
        if self.image.format == "PNG" and (keyed or self._deep()):
            return np.atleast_3d(imagecodecs.png_decode(self._content()))
        return None

    def _content(self) -> bytes:
        self.file.seek(0)
        return self.file.read()
