"""Encodes EXIF's directories, with the types that the standard gives their values."""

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
    """Encodes one directory. Pillow would guess the types, and strict readers skip wrong ones."""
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
    """Encodes a whole EXIF block. `others` are directories, by the tag that points to each."""
    pointers = dict.fromkeys(others, 0)
    tail = b""
    end_of_first = len(_HEAD) + len(directory_bytes(first | pointers, None, len(_HEAD)))
    for tag, entries in others.items():
        pointers[tag] = end_of_first + len(tail)
        tail += directory_bytes(entries, tag, pointers[tag])
    return b"Exif\0\0" + _HEAD + directory_bytes(first | pointers, None, len(_HEAD)) + tail


class _Text(bytes):
    """Marks text that is not ASCII, which Pillow would otherwise write as question marks."""


def writable(entries: Mapping[int, Any], group: int | None = None) -> Entries:
    """Returns the entries that Pillow can write. Cameras store some with the wrong type."""
    kept = {}
    for tag, value in entries.items():
        with suppress(Exception):
            if isinstance(value, str) and not value.isascii():
                value = _Text(value, "latin-1")
            directory_bytes({tag: value}, group, len(_HEAD))
            kept[tag] = value
    return kept
