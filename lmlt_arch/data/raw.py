"""Uncompressed images as binary PPM or PGM. OpenCV decodes them, and we crop them in place."""

import re

import numpy as np

from lmlt_arch.images.raster import Pixels

SUFFIXES = {1: ".pgm", 3: ".ppm"}  # by channels
_HEADER = re.compile(rb"P([56])\n([0-9]+) ([0-9]+)\n(255|65535)\n")
_TYPES = {255: "u1", 65535: ">u2"}


def encode(pixels: Pixels) -> bytes:
    height, width, channels = pixels.shape
    white = int(np.iinfo(pixels.dtype).max)
    header = f"P{5 if channels == 1 else 6}\n{width} {height}\n{white}\n"
    return header.encode() + pixels.astype(_TYPES[white], copy=False).tobytes()


def holds(content: memoryview) -> bool:
    return _HEADER.match(content) is not None


def view(content: memoryview) -> Pixels:
    """Returns the pixels as (H, W, 1 or 3) without copying them. 16 bits are big-endian."""
    header = _HEADER.match(content)
    if header is None:
        raise ValueError("its header is corrupt")
    kind, width, height, white = map(int, header.groups())
    values = np.frombuffer(content, _TYPES[white], offset=header.end())
    return values.reshape(height, width, 1 if kind == 5 else 3)
