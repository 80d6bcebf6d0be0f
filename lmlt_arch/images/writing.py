"""Encoding pictures, with their depth, alpha and colour profile."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import tifffile

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.images.formats import FORMATS, PNG_SIGNATURE
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.pictures import Picture

_KINDS = FORMATS | {"jpeg": "JPEG", "tiff": "TIFF"}


def encode_png(picture: Picture, compression: int = 1) -> bytes:
    pixels = picture.pixels
    if pixels.shape[2] == 2:  # OpenCV writes no grey with alpha, and Pillow none in 16 bits
        rows = pixels.astype(pixels.dtype.newbyteorder(">")).reshape(len(pixels), -1)
        body = np.pad(rows.view(np.uint8), ((0, 0), (1, 0))).tobytes()
        header = struct.pack(">IIBBxxx", *pixels.shape[1::-1], 8 * pixels.itemsize, 4)
        chunks = {b"IHDR": header, b"IDAT": zlib.compress(body, compression), b"IEND": b""}
        png = PNG_SIGNATURE + b"".join(_png_chunk(*chunk) for chunk in chunks.items())
    else:
        if pixels.shape[2] > 1:
            pixels = cv2.cvtColor(
                pixels, cv2.COLOR_RGBA2BGRA if picture.has_alpha else cv2.COLOR_RGB2BGR
            )
        png = cv2.imencode(".png", pixels, [cv2.IMWRITE_PNG_COMPRESSION, compression])[1].tobytes()
    if picture.profile:  # after the signature and the header
        png = png[:33] + _png_chunk(b"iCCP", b"ICC\0\0" + zlib.compress(picture.profile)) + png[33:]
    return png


def _png_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def encode_picture(picture: Picture, path: Path) -> bytes:
    """In the format that the suffix names. JPEG, WebP and BMP hold only 8 bits."""
    kind = _KINDS[path.suffix.lower()[1:]]
    if kind in ("JPEG", "BMP") and picture.transparent:
        raise UserError(f"Cannot write {path}: {kind} has no transparency. Use PNG, WebP or TIFF.")
    if kind == "PNG":
        return encode_png(picture)
    file = io.BytesIO()
    if kind == "TIFF":
        channels = picture.pixels.shape[2]
        tifffile.imwrite(
            file,
            picture.pixels[..., 0] if channels == 1 else picture.pixels,
            photometric="rgb" if channels > 2 else "minisblack",
            planarconfig="contig" if channels > 1 else None,
            extrasamples=["unassalpha"] if picture.has_alpha else None,
            compression="zlib",
            iccprofile=picture.profile,
        )
    else:
        image = picture.in_8_bits().to_pil()
        if not picture.transparent:
            image = image.convert(image.mode.removesuffix("A"))
        try:
            image.save(file, kind, quality=95, subsampling=0, icc_profile=picture.profile)
        except (OSError, ValueError) as error:  # WebP ends at 16,383 pixels a side
            raise UserError(f"Cannot write {path}: {first_line(error)}") from None
    return file.getvalue()
