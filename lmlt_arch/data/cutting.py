"""From one photo to its entries in the truth and in each set of inputs."""

import math
from pathlib import Path

from lmlt_arch.common.errors import UserError
from lmlt_arch.data.bicubic import downscale, trim
from lmlt_arch.data.stores import PNG_COMPRESSION, Entry
from lmlt_arch.images.pictures import Picture, Pixels
from lmlt_arch.images.reading import read_picture
from lmlt_arch.images.writing import encode_png

TILE, STEP = 480, 240


def convert(
    file: Path, name: str, scales: list[int], as_lmdb: bool
) -> tuple[dict[int, list[Entry]], list[str]]:
    """The entries by scale, where 1 is the truth, and what was done to the photo."""
    picture = read_picture(file)
    notes = ["Rounded from 16 to 8 bits"] * (picture.white > 255)
    notes += ["Laid over white, as parts were transparent"] * picture.transparent
    truth = picture.in_8_bits().rgb()
    # One truth LMDB serves every scale, so its sub-images start and end on their common multiple.
    multiple = math.lcm(*scales) if as_lmdb else max(scales)
    if min(truth.shape[:2]) < multiple:
        raise UserError(f"Cannot use {file}: a side is under {multiple} pixels.")
    images = {s: truth if s == 1 else downscale(truth, s) for s in scales}
    if not as_lmdb:
        return {s: [_entry(f"{name}x{s}" if s > 1 else name, images[s])] for s in scales}, notes

    rows, columns = (_spans(side, multiple) for side in trim(truth, multiple).shape[:2])
    boxes = [(*row, *column) for row in rows for column in columns]
    return {
        s: [
            _entry(f"{name}_s{i:03d}", images[s][top // s : bottom // s, left // s : right // s])
            for i, (top, bottom, left, right) in enumerate(boxes, 1)
        ]
        for s in scales
    }, notes


def _spans(side: int, multiple: int) -> list[tuple[int, int]]:
    tile, step = (max(size - size % multiple, multiple) for size in (TILE, STEP))
    if side <= tile:
        return [(0, side)]
    return [(start, start + tile) for start in (*range(0, side - tile, step), side - tile)]


def _entry(name: str, pixels: Pixels) -> Entry:
    return Entry(name, encode_png(Picture(pixels), PNG_COMPRESSION), pixels.shape)
