"""Turns photos into a set of ground-truth images and their standard bicubic inputs."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from lmlt_arch.common.errors import UserError, first_few
from lmlt_arch.common.files import Names
from lmlt_arch.data.cutting import Conversion, convert
from lmlt_arch.data.layout import BENCHMARKS, GT_FOLDER, LQ_FOLDER, Form, gt_subfolder, lq_subfolder
from lmlt_arch.data.publishing import (
    Jobs,
    Outcome,
    check_no_stale_inputs,
    check_parts,
    lmdb_key,
    scales_in,
    write_set,
)
from lmlt_arch.images.depth import FULL_RANGE, white_level_for
from lmlt_arch.images.finding import NotAnImage, find_images, none_found, real
from lmlt_arch.images.formats import MAX_PREPARED_PIXELS
from lmlt_arch.images.reading import read_header, read_image


def prepare(
    sources: list[Path],
    out: Path,
    scales: Iterable[int],
    as_lmdb: bool,
    force: bool = False,
    tiles: bool = False,
    keep_depth: bool = True,
    max_pixels: int = MAX_PREPARED_PIXELS,
    crop: bool | None = None,
) -> Outcome:
    """Writes the set completely or not at all. Unreadable files are left out and reported."""
    form = Form.FOLDERS
    if as_lmdb:
        form = Form.TILES if tiles else Form.RAW
    # Where the ground truth is already in its place, only its inputs are made.
    in_place = {real(source) for source in sources} == {real(out / gt_subfolder(as_lmdb))}
    # Otherwise, inputs at other scales would no longer match the ground truth.
    others = set() if in_place else scales_in(out, as_lmdb) - {1, *scales}
    wanted = {} if in_place else {gt_subfolder(as_lmdb): 1}
    wanted |= {lq_subfolder(s, as_lmdb): s for s in sorted({*scales, *others})}
    places = list(wanted)
    outcome = Outcome([out / part for part in places])
    if others:
        outcome.notes["Made again, to match the new ground truth"] = [
            str(out / lq_subfolder(s, as_lmdb)) for s in sorted(others)
        ]
    check_parts(sources, outcome.outputs, force)
    if in_place and not keep_depth:
        raise UserError("--no-keep-depth would change only the inputs. Use another --out.")
    if not in_place:
        check_no_stale_inputs(out, places, as_lmdb)
    names = _name(_find(sources, out, outcome), as_lmdb)
    renamed = {file: name for file, name in names.items() if name != file.stem and not as_lmdb}
    if renamed and in_place:
        raise UserError(
            f"{first_few(renamed)}: another image has the same name, so their inputs "
            "would be mixed up. Rename them, or use another --out."
        )
    if renamed:
        outcome.notes["Renamed, as the name was taken"] = [
            f"{f} as {n}" for f, n in renamed.items()
        ]

    # A fork's loader takes 65,535 for white, and so does rounding to 8 bits.
    white_level = _white_level(names, max_pixels) if tiles or not keep_depth else FULL_RANGE
    # The papers score a benchmark's images whole, and crop them for each scale on its own.
    names_benchmark = any(map(_is_benchmark, (out, *sources)))
    crop = not in_place and (not names_benchmark if crop is None else crop)
    conversion = Conversion(keep_depth, max_pixels, white_level, crop)
    jobs: Jobs = {
        str(f): partial(convert, f, name, places=wanted, form=form, conversion=conversion)
        for f, name in names.items()
    }
    write_set(jobs, out, places=places, as_lmdb=as_lmdb, force=force, outcome=outcome)
    return outcome


def _is_benchmark(path: Path) -> bool:
    """Manga109 comes in a folder such as Manga109_released_2023."""
    words = {word for part in path.parts for word in re.split(r"[-_. ]", part.lower())}
    return not words.isdisjoint(map(str.lower, BENCHMARKS))


def _find(sources: list[Path], out: Path, outcome: Outcome) -> list[Path]:
    """Finds the photos, and leaves out a set that was prepared inside a source folder."""
    files: dict[Path, Path] = {}
    reduced: dict[Path, None] = {}
    gt = real(out / GT_FOLDER)
    inputs = real(out / LQ_FOLDER)
    for source in sources:
        may_hold_gt = not real(source).is_relative_to(gt)
        try:
            found = find_images(source, outcome.skipped_notes)
        except NotAnImage as error:
            outcome.failures.append(str(error))
            continue
        for file in found:
            original = real(file)
            folders = file.relative_to(source).parts[:-1]
            if may_hold_gt and original.is_relative_to(gt):
                if out / GT_FOLDER in outcome.outputs:
                    raise UserError(
                        f"{out / GT_FOLDER} lies in {source} and would be replaced. "
                        "Use another --out."
                    )
            elif LQ_FOLDER in folders:
                reduced[source.joinpath(*folders[: folders.index(LQ_FOLDER) + 1])] = None
            elif original.is_relative_to(inputs) and not real(source).is_relative_to(inputs):
                reduced[file.parent] = None  # reached through a link
            else:
                files.setdefault(original, file)
    outcome.skipped_notes += [f"Skipped {folder}: it holds reduced inputs." for folder in reduced]
    if not files:
        raise none_found(sources, outcome.skipped_notes + outcome.failures)
    return list(files.values())


def _white_level(files: Iterable[Path], max_pixels: int) -> int:
    """Returns one white level for the whole set, so that a dark image stays the darker one."""
    level = white_level_for(0)
    for file in files:
        with suppress(UserError):  # it is reported when its turn comes
            if level < FULL_RANGE and read_header(file).deep:
                brightest = read_image(file, max_pixels=max_pixels).opaque().max()
                level = max(level, white_level_for(brightest))
    return level


def _name(files: list[Path], as_lmdb: bool) -> dict[Path, str]:
    names = Names()
    return {file: names.claim(lmdb_key(file.stem) if as_lmdb else file.stem) for file in files}
