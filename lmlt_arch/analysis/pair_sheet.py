"""Draws the pairs of a `DamagedPhotoDataset` as a sheet, or writes them as a fixed set."""

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from lmlt_arch.common.errors import UserError, error_context, suggestion
from lmlt_arch.common.files import Names, staging, write_atomically
from lmlt_arch.config.option_file import read_option_file
from lmlt_arch.config.schema import DEGRADED_SET, Options, validate
from lmlt_arch.data.degraded_dataset import DegradedDataset, seeded
from lmlt_arch.images.raster import Pixels, Raster
from lmlt_arch.images.writing import encode_image, encode_png
from lmlt_arch.training.sampler import IterationSampler

# In pixels of the sheet.
SIDE = 256
GAP = 8
CAPTION = 32

COLUMNS = 3  # pairs across the sheet


def dataset_of(file: Path, forced: Sequence[str], key: str | None) -> tuple[DegradedDataset, int]:
    """Returns the set and the run's seed. The rest of the file need not be ready to run."""
    written = read_option_file(file, forced)
    with error_context(file):
        options = validate(Options, written)
        sets = {name: s for name, s in options.datasets.items() if s.type == DEGRADED_SET}
        if not sets:
            raise UserError(f"It has no {DEGRADED_SET}.")
        key = key or next(iter(sets))
        if key not in sets:
            raise UserError(f"datasets.{key} is no {DEGRADED_SET}. {suggestion(key, sets)}")
        is_grey = 1 in map(options.network_g.extra.get, ("in_chans", "num_in_ch"))
        with error_context(f"datasets.{key}"):
            opt = sets[key].parts[0].for_basicsr(key, options.scale)
            return DegradedDataset(opt, 1 if is_grey else 3), options.manual_seed or 0


def sheet(dataset: DegradedDataset, seed: int, count: int, path: Path) -> bytes:
    """Returns an image of pairs, encoded for `path`. For a training set, they are the first."""
    if path.resolve().parent == dataset.reader.root.resolve():
        raise UserError(f"{path} would lie among the photos. Use another -o.")
    draws = list(
        IterationSampler(
            images=len(dataset), batch=count, rank=0, world_size=1, seed=seed, iterations=range(1)
        )
    )
    draws = draws if dataset.training else [(i, 0) for i in range(min(count, len(dataset)))]
    cell = (2 * SIDE + 3 * GAP, SIDE + GAP + CAPTION)
    rows = -(-len(draws) // COLUMNS)
    page = Image.new("RGB", (min(COLUMNS, len(draws)) * cell[0], rows * cell[1]), "white")
    for place, (index, sample_seed) in enumerate(draws):
        with seeded(sample_seed):
            drawn = dataset.draw(index)
        left = place % COLUMNS * cell[0] + GAP
        top = place // COLUMNS * cell[1] + GAP
        s = dataset.scale
        upscaled = drawn.pixels.repeat(s, axis=0).repeat(s, axis=1)
        page.paste(_middle(upscaled), (left, top))
        page.paste(_middle(drawn.gt), (left + SIDE + GAP // 4, top))
        caption = textwrap.fill(", ".join(drawn.applied) or "clean", 90)
        ImageDraw.Draw(page).text((left, top + SIDE + 2), caption, "black", font_size=12, spacing=1)
    return encode_image(Raster(np.asarray(page)), path)


def _middle(pixels: Pixels) -> Image.Image:
    """Returns the centre of an image. It repeats pixels, as resampling would hide the artefacts."""
    top, left = (max(side - SIDE, 0) // 2 for side in pixels.shape[:2])
    shown = Raster(pixels[top : top + SIDE, left : left + SIDE]).in_8_bits().to_pil()
    zoom = SIDE // max(shown.size)
    return shown.resize((shown.width * zoom, shown.height * zoom), Image.Resampling.NEAREST)


def write_set(dataset: DegradedDataset, folder: Path) -> None:
    if dataset.training:
        raise UserError("A training set has no end. Name a validation set with --set.")
    if os.path.lexists(folder):
        raise UserError(f"{folder} exists. Name a new folder.")
    names = Names()
    with staging(folder.parent) as scratch:
        for index, key in enumerate(dataset.paths):
            images = dataset.images_of(dataset.draw(index))
            name = names.claim(Path(dataset.reader.stem(key)).name)
            for part, pixels in (("HR", images["gt"]), ("LR", images["lq"])):
                write_atomically(scratch / "set" / part / f"{name}.png", encode_png(Raster(pixels)))
        (scratch / "set").rename(folder)
