"""Decodes HEIC and AVIF, which share a container and may have 10 or 12 bits."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image

from lmlt_arch.images.colour import profile_of_code_points, refuse_hdr, sdr_profile
from lmlt_arch.images.decoders import Decoder, Header
from lmlt_arch.images.decoders.pillow import PillowDecoder
from lmlt_arch.images.raster import Pixels, Raster, at_full_range, with_straight_alpha
from lmlt_arch.images.tags import Tags, resolution_in

# libheif tells only one of an image's colour boxes, and none of an animation's.
_NCLX = re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)


def _open(content: bytes) -> Any:
    return pillow_heif.open_heif(content, convert_hdr_to_8bit=False, hdr_to_16bit=False)


def _has_gain_map(content: bytes) -> bool:
    return b"tmap" in content[: int.from_bytes(content[:4], "big")]  # among the file's brands


def _profile_of(content: bytes, info: dict[str, Any], grey: bool) -> bytes | None:
    """Returns the file's ICC profile, or one for its code points. It refuses HDR."""
    stated = [(ord(primaries), ord(transfer)) for primaries, transfer in _NCLX.findall(content)]
    if _has_gain_map(content):  # the image is SDR, beside a box for what the map makes of it
        stated = []
    nclx = info.get("nclx_profile")
    if nclx:
        stated.insert(0, (nclx["color_primaries"], nclx["transfer_characteristics"]))
    for _, transfer in stated:
        refuse_hdr(transfer)
    profile = sdr_profile(info.get("icc_profile"))
    return profile or (profile_of_code_points(*stated[0], grey) if stated else None)


def _unread_parts(content: bytes, info: dict[str, Any]) -> list[str]:
    parts = {
        "its gain map": _has_gain_map(content),
        "its depth map": info.get("depth_images"),
        "its auxiliary images": info.get("aux"),
        "its thumbnail": info.get("thumbnails"),
        "its further metadata": info.get("metadata"),
    }
    return [name for name, present in parts.items() if present]


class HeicDecoder(Decoder):
    """libheif turns and crops the image, so the orientation in its EXIF no longer applies."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        self.content = file.read()
        self.heif = _open(self.content)
        self.info = self.heif.info
        self.profile = _profile_of(self.content, self.info, self.heif.mode[0] in "LI")

    def header(self) -> Header:
        width, height = self.heif.size
        others = len(self.heif) - 1
        unread = (f"{others} of its {others + 1} images",) if others else ()
        return Header(
            height, width, self.heif.has_alpha, unread=unread, deep=self.info["bit_depth"] > 8
        )

    def size(self, index: int) -> tuple[int, int]:
        return self.heif.size[::-1]

    def frame(self, index: int) -> Raster:
        pixels = at_full_range(np.array(self.heif), self.info["bit_depth"])
        straight = with_straight_alpha(pixels) if self.heif.premultiplied_alpha else pixels
        return Raster(straight, self.profile)

    def tags(self) -> Tags:
        exif = Image.Exif()
        exif.load(self.info.get("exif") or b"")
        tags = Tags.of(exif, resolution_in(exif, 1), self.info.get("xmp"))
        return replace(tags, dropped=tags.dropped + _unread_parts(self.content, self.info))


class AvifDecoder(PillowDecoder):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, ("AVIF",))

    def _profile(self) -> bytes | None:
        self.content = self._content()
        self.heif_info: dict[str, Any] = {}
        with suppress(ValueError):  # an animation need not hold the still that libheif looks for
            self.heif_info = _open(self.content).info  # Pillow tells neither depth nor colours
        self.bits = self.heif_info.get("bit_depth", 8)
        return _profile_of(self.content, self.heif_info | self.image.info, self.image.mode == "L")

    def _unread_parts(self) -> list[str]:
        return _unread_parts(self.content, self.heif_info)

    def _deep(self) -> bool:
        return self.bits > 8

    def _exact(self) -> Pixels | None:
        if not self._deep() or self.image.is_animated:
            return None
        return at_full_range(imagecodecs.avif_decode(self.content), self.bits)
