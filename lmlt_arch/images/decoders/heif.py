"""HEIC and AVIF, which share a container, may have 10 or 12 bits, and may name their colours."""

from contextlib import suppress
from typing import IO, Any

import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image

from lmlt_arch.images.decoders import Decoder, Header
from lmlt_arch.images.decoders.everyday import Everyday
from lmlt_arch.images.pictures import Picture, Pixels, at_full_range, with_straight_alpha
from lmlt_arch.images.tags import Tags, resolution_in

# Code points of ITU-T H.273.
HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
_SRGB_PRIMARIES = (1, 2, 5, 6)  # or unspecified, or the near ones of standard television


def _open(file: IO[bytes]) -> Any:
    file.seek(0)
    return pillow_heif.open_heif(file.read(), convert_hdr_to_8bit=False, hdr_to_16bit=False)


def _profile_of(colours: dict[str, Any]) -> bytes | None:
    """What a file says in code points, as the ICC profile that other formats need for it."""
    if kind := HDR_TRANSFERS.get(colours.get("transfer_characteristics", 0)):
        raise ValueError(f"it is HDR ({kind}), which would come out washed out. Export it as SDR.")
    if colours.get("color_primaries", 1) in _SRGB_PRIMARIES:
        return None
    white, red, green, blue = (
        [colours[f"color_primary_{name}_x"], colours[f"color_primary_{name}_y"], 1.0]
        for name in ("white", "red", "green", "blue")
    )
    coded = np.linspace(0, 1, 1024, dtype=np.float32)
    srgb = np.where(coded < 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)
    return imagecodecs.cms_profile(
        "rgb", whitepoint=white, primaries=red + green + blue, transferfunction=srgb
    )


class Heic(Decoder):
    """libheif turns and crops the picture, so the orientation in its EXIF no longer applies."""

    def __init__(self, file: IO[bytes]) -> None:
        self.heif = _open(file)
        self.info = self.heif.info
        self.profile = self.info.get("icc_profile") or _profile_of(
            self.info.get("nclx_profile", {})
        )

    def header(self) -> Header:
        (width, height), others = self.heif.size, len(self.heif) - 1
        unread = (f"{others} of its {others + 1} pictures",) * bool(others)
        return Header(height, width, self.heif.has_alpha, unread=unread)

    def size(self, index: int) -> tuple[int, int]:
        return self.heif.size[::-1]

    def frame(self, index: int) -> Picture:
        pixels = at_full_range(np.array(self.heif), self.info["bit_depth"])
        straight = with_straight_alpha(pixels) if self.heif.premultiplied_alpha else pixels
        return Picture(straight, self.profile)

    def tags(self) -> Tags:
        exif = Image.Exif()
        exif.load(self.info.get("exif") or b"")
        return Tags.of(exif, resolution_in(exif, 1))

    def xmp(self) -> bytes:
        return self.info.get("xmp") or b""


class Avif(Everyday):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, ("AVIF",))
        info: dict[str, Any] = {}
        with suppress(ValueError):  # an animation need not hold the still that libheif looks for
            info = _open(file).info  # Pillow tells neither the depth nor the colours
        self.bits = info.get("bit_depth", 8)
        self.image.info.setdefault("icc_profile", _profile_of(info.get("nclx_profile", {})))

    def _deep(self) -> bool:
        return self.bits > 8

    def _exact(self) -> Pixels | None:
        if not self._deep() or self.image.is_animated:
            return None
        return at_full_range(imagecodecs.avif_decode(self._content()), self.bits)
