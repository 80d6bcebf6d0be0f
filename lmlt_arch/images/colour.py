"""Turns each way in which a file can state its colours into an ICC profile."""

import functools
import re
from dataclasses import replace
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base, Interop

from lmlt_arch.images.raster import Raster, as_rgb

Chromaticities = tuple[float, ...]  # x and y of white, red, green and blue, as in PNG's cHRM

_D65 = (0.3127, 0.329)
_ILLUMINANT_C = (0.31, 0.316)
_SRGB = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
# Code points of ITU-T H.273. Viewers show the other primaries and transfers as sRGB.
_PRIMARIES = {
    4: (*_ILLUMINANT_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    7: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    8: (*_ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
    22: (*_D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),
}
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}
HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
# An ICC profile marks HDR in its cicp tag. Older ones only have it in their name.
_ICC_TRANSFER = re.compile(rb"cicp\0{4}.(.)", re.DOTALL)
_HDR_NAME = re.compile(rb"(?:2020|2100|P3|sRGB)[ _;-]+(?:[ -~]{1,24}[ _(])?(PQ|HLG)")


def refuse_hdr(transfer: int) -> None:
    kind = HDR_TRANSFERS.get(transfer)
    if kind:
        raise ValueError(f"it is HDR ({kind}), which would come out washed out. Export it as SDR.")


def sdr_profile(profile: bytes | None) -> bytes | None:
    """Returns a file's own ICC profile, and refuses one that describes HDR."""
    if not profile:
        return None
    tag = _ICC_TRANSFER.search(profile)
    name = _HDR_NAME.search(profile.replace(b"\0", b""))  # it may be UTF-16
    if tag:
        refuse_hdr(ord(tag[1]))
    elif name:
        refuse_hdr(16 if name[1] == b"PQ" else 18)
    return profile


def profile_of_code_points(primaries: int, transfer: int, grey: bool) -> bytes | None:
    """Returns the profile for PNG's cICP, or for the nclx of HEIC and AVIF. None means sRGB."""
    refuse_hdr(transfer)
    return _profile(_PRIMARIES.get(primaries, _SRGB), _GAMMAS.get(transfer), grey)


def profile_of_png(info: dict[Any, Any], grey: bool) -> bytes | None:
    """Returns the profile for the chunks gAMA and cHRM. An sRGB chunk overrules them."""
    exponent = info.get("gamma")
    chromaticities = info.get("chromaticity")
    if "srgb" in info:
        return None
    # Programs write 1 / 2.2 to mean sRGB.
    is_usual = not isinstance(exponent, float) or exponent <= 0 or abs(exponent - 1 / 2.2) < 0.005
    if not (isinstance(chromaticities, tuple) and len(chromaticities) == 8 and all(chromaticities)):
        chromaticities = _SRGB
    return _profile(chromaticities, None if is_usual else 1 / info["gamma"], grey)


def profile_of_exif(exif: Image.Exif) -> bytes | None:
    """Returns Adobe RGB's profile if the EXIF marks it, as cameras do in place of embedding it."""
    capture = exif.get_ifd(IFD.Exif)
    index = exif.get_ifd(IFD.Interop).get(Interop.InteropIndex) if IFD.Interop in capture else None
    space = capture.get(Base.ColorSpace)
    is_adobe = space == 2 or (index == "R03" and space != 1)
    return imagecodecs.cms_profile("adobergb") if is_adobe else None


@functools.lru_cache(maxsize=16)
def _profile(chromaticities: Chromaticities, gamma: float | None, grey: bool) -> bytes | None:
    """Builds an ICC profile. A `gamma` of None stands for sRGB's curve."""
    if gamma is None and (grey or np.allclose(chromaticities, _SRGB, atol=0.002)):
        return None
    white, *primaries = ([x, y, 1.0] for x, y in np.reshape(chromaticities, (4, 2)).tolist())
    if grey:
        return imagecodecs.cms_profile("gray", whitepoint=white, gamma=gamma)
    coded = np.linspace(0, 1, 1024, dtype=np.float32)
    srgb = np.where(coded < 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)
    curve: dict[str, Any] = {"gamma": gamma} if gamma else {"transferfunction": srgb}
    return imagecodecs.cms_profile("rgb", whitepoint=white, primaries=sum(primaries, []), **curve)


def is_grey_profile(profile: bytes) -> bool:
    return profile[16:20] == b"GRAY"


def in_srgb(image: Raster) -> Raster:
    """Applies the image's profile to its pixels, for a format that cannot hold the profile."""
    if image.profile is None:
        return image
    colour = image.colour
    srgb = imagecodecs.cms_profile("srgb")
    source = colour[..., 0] if is_grey_profile(image.profile) else as_rgb(colour)
    converted = imagecodecs.cms_transform(
        np.ascontiguousarray(source), image.profile, srgb, outcolorspace="rgb"
    )
    alpha = image.pixels[..., colour.shape[2] :]
    return replace(image, pixels=np.concatenate([converted, alpha], axis=2), profile=None)
