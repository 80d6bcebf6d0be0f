"""The fast form of a picture: binary PPM, which OpenCV decodes and we crop without decoding."""

import re

import numpy as np

from lmlt_arch.images.pictures import Pixels

SUFFIX = ".ppm"
_HEADER = re.compile(rb"P6\n([0-9]+) ([0-9]+)\n(255|65535)\n")
_TYPES = {255: "u1", 65535: ">u2"}


def encode(rgb: Pixels) -> bytes:
    white = int(np.iinfo(rgb.dtype).max)
    header = f"P6\n{rgb.shape[1]} {rgb.shape[0]}\n{white}\n"
    return header.encode() + rgb.astype(_TYPES[white], copy=False).tobytes()


def holds(content: memoryview) -> bool:
    return _HEADER.match(content) is not None


def view(content: memoryview) -> Pixels:
    """(H, W, 3) in the same memory. 16 bits are big-endian."""
    header = _HEADER.match(content)
    if header is None:
        raise ValueError("its header is damaged")
    width, height, white = map(int, header.groups())
    return np.frombuffer(content, _TYPES[white], offset=header.end()).reshape(height, width, 3)
