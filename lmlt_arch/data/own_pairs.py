"""Converts a user's own pairs to uncompressed LMDBs, unchanged unless they are aligned."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import Names
from lmlt_arch.data.alignment import Aligner
from lmlt_arch.data.bicubic import trim
from lmlt_arch.data.cutting import FIRST_ONLY, OVER_WHITE
from lmlt_arch.data.layout import SCALES, gt_subfolder, lq_subfolder
from lmlt_arch.data.naming import Templates, pair_up, unpaired_notes
from lmlt_arch.data.publishing import (
    Converted,
    Jobs,
    Outcome,
    check_no_stale_inputs,
    check_parts,
    lmdb_key,
    write_set,
)
from lmlt_arch.data.readers import Reader, open_reader
from lmlt_arch.data.registration import zoom_between
from lmlt_arch.data.writers import Entry
from lmlt_arch.images.depth import FULL_RANGE, OVERSHOOT, white_level_for
from lmlt_arch.images.raster import Raster
from lmlt_arch.images.reading import check_size

Inputs = dict[int, tuple[Reader, dict[str, str]]]  # by scale, with the key for each ground truth


def convert_pairs(
    gt: Path,
    inputs: list[Path],
    out: Path,
    scales: list[int] | None,
    templates: Templates,
    aligner: Aligner | None,
    force: bool,
    max_pixels: int,
) -> Outcome:
    """Converts the pairs. Each of `inputs` is a folder or LMDB, whose sizes tell its scale."""
    for root in (gt, *inputs):
        if not root.is_dir():
            raise UserError(f"There is no folder {root}.")
    if aligner and len(inputs) > 1:
        raise UserError("A ground truth can be aligned with only one set of --inputs.")
    gt_reader = open_reader(gt)
    stated = scales[0] if scales and len(inputs) == 1 else None
    keys = gt_reader.keys()
    found: Inputs = {}
    skipped = gt_reader.skipped_notes()
    for reader in map(open_reader, inputs):
        partners = pair_up(gt_reader, keys, reader, templates, stated)
        skipped += reader.skipped_notes() + unpaired_notes(keys, partners)
        keys = list(partners)
        if aligner and aligner.register:
            scale = stated or _scale(gt_reader, reader, partners, partial(_zoom, max_pixels))
        else:
            scale = _scale(gt_reader, reader, partners, _size_ratio)
        if scale in found:
            raise UserError(f"{found[scale][0].root} and {reader.root} are both at x{scale}.")
        found[scale] = (reader, partners)
    if scales and set(scales) != found.keys():
        raise UserError(f"--scale disagrees with the inputs, which are at {sorted(found)}.")

    places = [gt_subfolder(True), *(lq_subfolder(scale, True) for scale in sorted(found))]
    outcome = Outcome([out / part for part in places])
    taken = Names()
    outcome.skipped_notes += dict.fromkeys(skipped)  # one folder may hold both
    check_parts([gt, *inputs], outcome.outputs, force)
    check_no_stale_inputs(out, places, as_lmdb=True)
    if aligner and aligner.match_colours:
        aligner.white_level = _white_level(gt_reader, reader, partners, max_pixels)
    jobs: Jobs = {
        gt_reader.locate(key): partial(
            _convert,
            gt_reader,
            key,
            name=taken.claim(lmdb_key(gt_reader.name(key))),
            inputs=found,
            aligner=aligner,
            max_pixels=max_pixels,
        )
        for key in keys
    }
    write_set(jobs, out, places=places, as_lmdb=True, force=force, outcome=outcome)
    return outcome


def _size_ratio(gt_reader: Reader, key: str, inputs: Reader, name: str) -> int:
    return max(gt_reader.header(key)[:2]) // max(inputs.header(name)[:2])


def _zoom(max_pixels: int, gt_reader: Reader, key: str, inputs: Reader, name: str) -> int:
    """A zoom lens gives files of equal size, so the content has to tell the scale."""
    gt = _read(gt_reader, key, max_pixels).opaque()
    return round(zoom_between(gt, _read(inputs, name, max_pixels).opaque()))


def _scale(
    gt_reader: Reader,
    inputs: Reader,
    partners: dict[str, str],
    scale_of: Callable[[Reader, str, Reader, str], int],
) -> int:
    """Returns the most common scale of the first pairs. A pair that differs is reported later."""
    scales: Counter[int] = Counter()
    failure = None
    for key, name in list(partners.items())[:15]:
        try:
            scales[scale_of(gt_reader, key, inputs, name)] += 1
        except UserError as error:
            failure = error
    if failure and not scales:
        raise failure
    ((scale, _),) = scales.most_common(1)
    if scale not in SCALES:
        raise UserError(
            f"The images in {gt_reader.root} must be 1 to {SCALES[-1]} times as large as those in "
            f"{inputs.root}. Name the ground truth first, and its inputs after --inputs."
        )
    return scale


def _white_level(
    gt_reader: Reader, inputs: Reader, partners: dict[str, str], max_pixels: int
) -> int:
    """Returns the white level that training would find in the pairs before they are matched."""
    level = white_level_for(0)
    for key, name in partners.items():
        with suppress(UserError):  # it is reported when its turn comes
            gt = _read(gt_reader, key, max_pixels).opaque()
            lq = _read(inputs, name, max_pixels).opaque()
            if gt.itemsize == 1 or lq.itemsize == 1:
                return FULL_RANGE
            level = max(level, white_level_for(max(gt.max(), lq.max() / OVERSHOOT)))
        if level == FULL_RANGE:
            break
    return level


def _read(reader: Reader, key: str, max_pixels: int) -> Raster:
    header = reader.header(key)
    check_size(header.width, header.height, max_pixels, reader.locate(key))
    return reader.read(key)


def _convert(
    gt_reader: Reader, key: str, name: str, inputs: Inputs, aligner: Aligner | None, max_pixels: int
) -> Converted:
    gt = _read(gt_reader, key, max_pixels)
    multiple = math.lcm(*inputs)
    file = gt_reader.locate(key)
    if min(gt.pixels.shape[:2]) < multiple:
        raise UserError(f"Cannot use {file}: a side is under {multiple} pixels.")
    h, w = gt.pixels.shape[:2]
    kept = gt.opaque()
    entries = {}
    transparent = gt.transparent
    for scale, (reader, partners) in inputs.items():
        small = _read(reader, partners[key], max_pixels)
        pixels = small.opaque()
        if pixels.shape[:2] != (h // scale, w // scale) and not (aligner and aligner.register):
            raise UserError(
                f"The scale is {scale}, but {file} is {w}x{h} and its input "
                f"{reader.locate(partners[key])} is {pixels.shape[1]}x{len(pixels)}."
            )
        if aligner:
            kept, pixels = aligner.align(kept, pixels, scale, file)
        kept = trim(kept, multiple)
        pixels = pixels[: kept.shape[0] // scale, : kept.shape[1] // scale]
        entries[lq_subfolder(scale, True)] = [Entry.raw(name, pixels)]
        transparent |= small.transparent
    entries[gt_subfolder(True)] = [Entry.raw(name, kept)]
    notes = [OVER_WHITE] if transparent else []
    return entries, notes + ([FIRST_ONLY] if gt_reader.header(key).has_further_images else [])
