"""Makes the four sets of a fine-tuning run, from a user's images and scikit-image's samples."""

import math
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import Names, staging
from lmlt_arch.data.layout import FineTuningSet
from lmlt_arch.data.publishing import lmdb_key
from lmlt_arch.data.writers import Entry, LmdbWriter
from lmlt_arch.images.depth import at_white_level
from lmlt_arch.images.formats import MAX_PREPARED_PIXELS
from lmlt_arch.images.raster import Pixels, Raster
from lmlt_arch.images.reading import read_image

HELD_OUT_EVERY = 5
MAX_HELD_OUT = 8
TILE = 256  # each tile of a validation set gets degradations of its own
TILES_PER_IMAGE = 4
SMALLEST_SIDE = 32
# The replayed samples need only be varied, since their targets are the starting weights' results.
REPLAYED = (
    *("astronaut.png", "coffee.png", "motorcycle_left.png", "ihc.png", "rocket.jpg", "logo.png"),
    *("brick.png", "grass.png", "page.png", "text.png", "horse.png"),
)
ELSEWHERE = ("chelsea.png", "camera.png", "coins.png", "gravel.png")


def write_sets(images: list[Path], out: Path) -> list[Path]:
    """Writes an LMDB of 8-bit RGB for each set, all or none. It returns the held-out images."""
    if len(images) < 2:
        raise UserError("Fine-tuning needs at least two images: one is kept apart for scoring.")
    held_out = images[:: max(HELD_OUT_EVERY, math.ceil(len(images) / MAX_HELD_OUT))]
    samples = Path(str(files("skimage") / "data"))
    sources = {
        FineTuningSet.TRAIN: [image for image in images if image not in held_out],
        FineTuningSet.REPLAY: [samples / name for name in REPLAYED],
        FineTuningSet.HELD_OUT: held_out,
        FineTuningSet.ELSEWHERE: [samples / name for name in ELSEWHERE],
    }
    with staging(out.parent) as scratch:
        draft = scratch / out.name
        draft.mkdir()
        for kind, sources_of_set in sources.items():
            writer = LmdbWriter(draft / kind.value)
            is_scored = kind in (FineTuningSet.HELD_OUT, FineTuningSet.ELSEWHERE)
            names = Names()
            for file in sources_of_set:
                parts = _tiles(_read(file)) if is_scored else [_read(file)]
                writer.add([Entry.raw(names.claim(lmdb_key(file.stem)), part) for part in parts])
            writer.close()
        draft.rename(out)
    return held_out


def _read(file: Path) -> Pixels:
    rgb = at_white_level(read_image(file, max_pixels=MAX_PREPARED_PIXELS).rgb())
    if min(rgb.shape[:2]) < SMALLEST_SIDE:
        raise UserError(f"{file} is too small to learn from: it needs sides of {SMALLEST_SIDE}.")
    return Raster(rgb).in_8_bits().pixels


def _tiles(pixels: Pixels) -> Iterator[Pixels]:
    """Yields the tiles with the most detail. A blank one would have an infinite PSNR."""
    rows = np.array_split(pixels, max(len(pixels) // TILE, 1))
    columns = max(pixels.shape[1] // TILE, 1)
    tiles = [tile for row in rows for tile in np.array_split(row, columns, axis=1)]
    details = [np.abs(np.diff(tile.astype(np.int16), axis=0)).mean() for tile in tiles]
    for index in np.argsort(details)[::-1][:TILES_PER_IMAGE]:
        if details[index] >= max(details) / 4:
            yield np.ascontiguousarray(tiles[index])
