"""EXIF's directories as bytes, with the types that the standard gives their values."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from PIL import TiffTags
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

Entries = dict[int, Any]

_HEAD = b"II*\0\x08\0\0\0"
_SIGNED = (Base.ShutterSpeedValue, Base.BrightnessValue, Base.ExposureBiasValue)


def directory_bytes(entries: Entries, group: int | None, offset: int, head: bytes = _HEAD) -> bytes:
    """Pillow guesses a type from the value, and strict readers pass over a wrong one."""
    directory = ImageFileDirectory_v2(head, group=group)
    for tag, value in entries.items():
        if group == IFD.Exif and isinstance(value, bytes) and not isinstance(value, _Text):
            directory.tagtype[tag] = TiffTags.UNDEFINED
        elif isinstance(value, _Text):
            directory.tagtype[tag] = TiffTags.ASCII
        elif tag in _SIGNED:
            directory.tagtype[tag] = TiffTags.SIGNED_RATIONAL
        elif isinstance(value, float):
            directory.tagtype[tag] = TiffTags.RATIONAL
        directory[tag] = value
    return directory.tobytes(offset)


def exif_bytes(first: Entries, others: dict[int, Entries]) -> bytes:
    """`others` go by the tag that points to each."""
    pointers, tail = dict.fromkeys(others, 0), b""
    end_of_first = len(_HEAD) + len(directory_bytes(first | pointers, None, len(_HEAD)))
    for tag, entries in others.items():
        pointers[tag] = end_of_first + len(tail)
        tail += directory_bytes(entries, tag, pointers[tag])
    return b"Exif\0\0" + _HEAD + directory_bytes(first | pointers, None, len(_HEAD)) + tail


class _Text(bytes):
    """Pillow reads text as Latin-1, and would write all that is not ASCII as "?"."""


def writable(entries: Mapping[int, Any], group: int | None = None) -> Entries:
    """Cameras write values of the wrong type, which Pillow reads but cannot write."""
    kept = {}
    for tag, value in entries.items():
        with suppress(Exception):
            if isinstance(value, str) and not value.isascii():
                value = _Text(value, "latin-1")
            directory_bytes({tag: value}, group, len(_HEAD))
            kept[tag] = value
    return kept
