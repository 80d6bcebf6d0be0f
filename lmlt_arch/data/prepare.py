"""From photos to a set of truth images and their standard bicubic inputs."""

import math
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import lmdb
from tqdm import tqdm

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.files import claim_name, some, staging
from lmlt_arch.common.pipeline import ahead, background
from lmlt_arch.data.bicubic import downscale, trim
from lmlt_arch.data.stores import PNG_COMPRESSION, Entry, FolderStore, LmdbStore
from lmlt_arch.images.finding import find_pictures
from lmlt_arch.images.pictures import Picture, Pixels
from lmlt_arch.images.reading import read_picture
from lmlt_arch.images.writing import encode_png

TILE, STEP = 480, 240
MAX_THREADS = 16  # each holds a photo, and several copies of it in float64


@dataclass
class Outcome:
    outputs: list[Path]
    written: int = 0
    failures: list[str] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)  # what was done, and to which files


def prepare(
    sources: list[Path], out: Path, scales: Iterable[int], as_lmdb: bool, force: bool = False
) -> Outcome:
    """Every output appears whole or not at all. Unreadable files are left out and reported."""
    places = {1: "HR.lmdb" if as_lmdb else "HR"}
    for s in sorted(set(scales)):
        places[s] = f"LR_bicubic_X{s}.lmdb" if as_lmdb else f"LR_bicubic/X{s}"
    in_place = [source.resolve() for source in sources] == [(out / places[1]).resolve()]
    if in_place:  # the truth is where it belongs, so only its inputs are made
        del places[1]
    outcome = Outcome([out / place for place in places.values()])
    files = _find(sources, out, outcome.outputs, force)
    names = _unique_names(files, as_lmdb)
    if renamed := [f"{f} as {n}" for f, n in names.items() if n != f.stem and not as_lmdb]:
        outcome.notes["Renamed, as the name was taken"] = renamed

    def convert(file: Path) -> tuple[dict[int, list[Entry]], list[str]]:
        return _convert(file, names[file], list(places), as_lmdb)

    try:
        with staging(out) as scratch:
            with ExitStack() as stack:
                store = LmdbStore if as_lmdb else FolderStore
                stores = {s: store(scratch / place) for s, place in places.items()}
                for each in stores.values():
                    stack.enter_context(closing(each))
                threads = min(os.cpu_count() or 1, MAX_THREADS)
                results = ahead(stack.enter_context(background(threads)), convert, files, threads)
                for file, result in zip(tqdm(files, unit="image"), results, strict=True):
                    try:
                        entries, notes = result.result()
                    except UserError as error:
                        outcome.failures.append(str(error))
                        continue
                    for s, each in stores.items():
                        each.add(entries[s])
                    for note in notes:
                        outcome.notes.setdefault(note, []).append(str(file))
                    outcome.written += 1
            if not outcome.written:
                raise UserError("\n".join([*outcome.failures, "Nothing was written."]))
            for s, place in places.items():
                (out / place).parent.mkdir(exist_ok=True)
                if (out / place).exists():
                    (out / place).rename(scratch / f"replaced-{s}")
                (scratch / place).rename(out / place)
    except (OSError, lmdb.Error) as error:
        raise UserError(f"Cannot write to {out}: {first_line(error)}") from None
    return outcome


def _find(sources: list[Path], out: Path, outputs: list[Path], force: bool) -> list[Path]:
    for output in outputs:
        if any(source.resolve().is_relative_to(output.resolve()) for source in sources):
            raise UserError(f"{output} holds a source and would be replaced. Use another --out.")
    if not force and (taken := [str(output) for output in outputs if output.exists()]):
        raise UserError(f"Already there: {some(taken)}. Pass --force to replace, or another --out.")
    files: dict[Path, Path] = {}
    for source in sources:
        # A set that was prepared inside a source folder is not more photos.
        ours = [p.resolve() for p in (out / "HR", out / "LR_bicubic")]
        ours = [p for p in ours if not source.resolve().is_relative_to(p)]
        for file in find_pictures(source):
            if not any(file.resolve().is_relative_to(p) for p in ours):
                files.setdefault(file.resolve(), file)
            elif force and file.resolve().is_relative_to(ours[0]) and out / "HR" in outputs:
                raise UserError(
                    f"{out / 'HR'} lies in {source} and would be replaced. Use another --out."
                )
    if not files:
        raise UserError(f"There are no images in {some([str(source) for source in sources])}.")
    return list(files.values())


def _unique_names(files: list[Path], as_lmdb: bool) -> dict[Path, str]:
    names = {}
    taken: set[str] = set()
    for file in files:
        # Stock BasicSR cuts an LMDB key at its first dot or space, and reads only ASCII.
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", file.stem) if as_lmdb else file.stem
        names[file] = claim_name(stem, taken)
    return names


def _convert(
    file: Path, name: str, scales: list[int], as_lmdb: bool
) -> tuple[dict[int, list[Entry]], list[str]]:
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
