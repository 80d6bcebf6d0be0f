"""Reads how a video is meant to be shown: its colours, orientation, crop and pixel shape."""

import re
import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from lmlt_arch.images.colour import HDR_TRANSFERS
from lmlt_arch.images.raster import SIDEWAYS
from lmlt_arch.videos.pyav import av, summary_of

# Code points of ITU-T H.273, and FFmpeg's for the range.
RGB = 0
BT709 = 1
UNSPECIFIED = 2
RESERVED = 3
BT601 = 6
LIMITED = 1
FULL = 2
# The signs of a display matrix's first four entries, and the EXIF orientation that says the same.
_ORIENTATIONS = {
    **{(1, 0, 0, 1): 1, (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4},
    **{(0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8},
}
_FIELD_ORDER = re.compile(r".*[( ](top|bottom) (coded )?first")  # on a summary's first line
_CROP = re.compile(r"^ +frame cropping: (\d+)/(\d+)/(\d+)/(\d+)$", re.IGNORECASE | re.MULTILINE)
# Side data that PyAV cannot write.
_DROPPED = {
    "SPHERICAL": "its 360° tag, so players will show it flat",
    "STEREO3D": "its stereo tag, so players will show both views",
    "ICC_PROFILE": "its ICC profile",
    "A53_CC": "its closed captions",
}


@dataclass(frozen=True)
class StreamProperties:
    height: int  # once it is upright
    width: int
    orientation: int
    pixel_aspect: Fraction  # likewise
    matrix: int
    range: int
    primaries: int
    transfer: int
    deep: bool  # over 8 bits
    grey: bool
    stored_size: tuple[int, int]  # width and height, before the crop and the rotation
    crop: tuple[slice, slice]  # the rows and columns that are shown
    dropped: list[str]  # in words

    @property
    def deep_grey(self) -> bool:
        """Whether it is grey of more than 8 bits, as instruments write it."""
        return self.deep and self.grey

    @classmethod
    def of(cls, frame: Any, stream: Any) -> "StreamProperties":
        orientation = _orientation(frame)
        aspect = stream.sample_aspect_ratio or Fraction(1)
        left, right, top, bottom = _margins(stream)
        height = frame.height - top - bottom
        width = frame.width - left - right
        if min(height, width) < 1:
            raise ValueError("it is cropped to nothing")
        crop = slice(top, top + height), slice(left, left + width)
        if orientation in SIDEWAYS:
            height, width = width, height
            aspect = 1 / aspect
        matrix, range_ = coding_of(frame)
        if matrix == RGB:  # few players show that, so it is written as other videos are
            matrix = BT709
            range_ = LIMITED
        primaries, transfer = (
            UNSPECIFIED if value in (0, RESERVED) else value
            for value in (frame.color_primaries, frame.color_trc)
        )
        deep = frame.format.components[0].bits > 8
        dropped = [name for kind, name in _DROPPED.items() if _side_data(frame, kind) is not None]
        return cls(
            height=height,
            width=width,
            orientation=orientation,
            pixel_aspect=aspect,
            matrix=matrix,
            range=range_,
            primaries=primaries,
            transfer=transfer,
            deep=deep,
            grey=frame.format.name.startswith(("gray", "ya")),
            stored_size=(frame.width, frame.height),
            crop=crop,
            dropped=dropped,
        )


def _margins(stream: Any) -> tuple[int, ...]:
    """Returns how much the container crops on the left, right, top and bottom."""
    found = _CROP.search(summary_of(stream))
    return tuple(map(int, found.groups())) if found else (0, 0, 0, 0)


def coding_of(frame: Any) -> tuple[int, int]:
    """Returns the colour matrix and range. If the file names none, they follow from its size."""
    if frame.format.is_rgb or frame.format.has_palette:
        return RGB, FULL
    matrix = frame.colorspace
    name = frame.format.name
    if matrix in (RGB, UNSPECIFIED, RESERVED):
        matrix = BT709 if frame.width >= 1280 or frame.height > 576 else BT601
    return matrix, frame.color_range or (FULL if name.startswith(("yuvj", "gray")) else LIMITED)


def is_marked_interlaced(stream: Any) -> bool:
    """Whether the container marks the stream as interlaced. Its frames need not say so."""
    return bool(_FIELD_ORDER.match(summary_of(stream)))


def unsupported_reason(frame: Any) -> str | None:
    """Returns why the network would spoil this frame, or None."""
    dolby = _side_data(frame, "DOVI_METADATA") is not None
    hdr = "Dolby Vision" if dolby else HDR_TRANSFERS.get(frame.color_trc)
    if frame.color_trc == UNSPECIFIED and _side_data(frame, "MASTERING_DISPLAY_METADATA"):
        hdr = hdr or "by its mastering metadata"
    if hdr:
        return f"it is HDR ({hdr}), and the networks know only SDR. Export or tone-map it to SDR"
    return None


def _side_data(frame: Any, kind: str) -> Any:
    """Returns side data. `frame.side_data` makes a reference cycle, which would keep the frame."""
    return av.sidedata.sidedata.SideDataContainer(frame).get(kind)


def _orientation(frame: Any) -> int:
    matrix = _side_data(frame, "DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
    signs = tuple((value > 0) - (value < 0) for value in (a, b, c, d))
    if signs not in _ORIENTATIONS:
        raise ValueError(f"it is to be shown turned by {frame.rotation} degrees, no right angle")
    return _ORIENTATIONS[signs]
