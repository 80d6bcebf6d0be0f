"""Converts a user's own pairs to uncompressed LMDBs, with every pixel unchanged."""

import math
from collections import Counter
from functools import partial
from pathlib import Path

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import Names
from lmlt_arch.data.bicubic import trim
from lmlt_arch.data.cutting import FIRST_ONLY, OVER_WHITE
from lmlt_arch.data.layout import SCALES, gt_subfolder, lq_subfolder
from lmlt_arch.data.pairing import pair_up
from lmlt_arch.data.publishing import (
    Converted,
    Jobs,
    Outcome,
    check_no_stale_inputs,
    check_parts,
    lmdb_key,
    write_set,
)
from lmlt_arch.data.stores import Entry, Storage, open_storage
from lmlt_arch.images.raster import Raster
from lmlt_arch.images.reading import check_size

Inputs = dict[int, tuple[Storage, dict[str, str]]]  # by scale, with the key for each ground truth


def convert_pairs(
    gt: Path,
    inputs: list[Path],
    out: Path,
    scales: list[int] | None,
    template: str | None,
    force: bool,
    max_pixels: int,
) -> Outcome:
    """Converts the pairs. Each of `inputs` is a folder or LMDB, whose sizes tell its scale."""
    for root in (gt, *inputs):
        if not root.is_dir():
            raise UserError(f"There is no folder {root}.")
    gt_store = open_storage(gt)
    keys = gt_store.keys()
    found: Inputs = {}
    for storage in map(open_storage, inputs):
        names = pair_up(gt_store, keys, storage, template or _template(gt_store, storage))
        partners = dict(zip(keys, names, strict=True))
        scale = _scale(gt_store, storage, partners)
        if scale in found:
            raise UserError(f"{found[scale][0].root} and {storage.root} are both at x{scale}.")
        found[scale] = (storage, partners)
    if scales and set(scales) != found.keys():
        raise UserError(f"--scale disagrees with the inputs, which are at {sorted(found)}.")

    places = [gt_subfolder(True), *(lq_subfolder(scale, True) for scale in sorted(found))]
    outcome, taken = Outcome([out / part for part in places]), Names()
    for storage in (gt_store, *(storage for storage, _ in found.values())):
        outcome.skipped_notes += storage.skipped_notes()
    check_parts([gt, *inputs], outcome.outputs, force)
    check_no_stale_inputs(out, places, as_lmdb=True)
    jobs: Jobs = {
        gt_store.locate(key): partial(
            _convert, gt_store, key, taken.claim(lmdb_key(gt_store.stem(key))), found, max_pixels
        )
        for key in keys
    }
    write_set(jobs, out, places, True, outcome)
    return outcome


def _template(gt_store: Storage, inputs: Storage) -> str:
    """Guesses `filename_tmpl`: the ground truth's own name, or that with `x2` and so on."""
    stems, present = (set(map(each.stem, each.keys())) for each in (gt_store, inputs))
    endings = ["", *(f"x{scale}" for scale in SCALES)]
    return "{}" + max(endings, key=lambda ending: len({s + ending for s in stems} & present))


def _scale(gt_store: Storage, inputs: Storage, partners: dict[str, str]) -> int:
    """Returns the most common scale of the first pairs. A pair that differs is reported later."""
    scales: Counter[int] = Counter()
    failure = None
    for key, name in list(partners.items())[:15]:
        try:
            scales[max(gt_store.header(key)[:2]) // max(inputs.header(name)[:2])] += 1
        except UserError as error:
            failure = error
    if failure and not scales:
        raise failure
    ((scale, _),) = scales.most_common(1)
    if scale not in SCALES:
        raise UserError(
            f"The images in {gt_store.root} must be 1 to {SCALES[-1]} times as large as those in "
            f"{inputs.root}. Name the ground truth first, and its inputs after --inputs."
        )
    return scale


def _read(storage: Storage, key: str, max_pixels: int) -> Raster:
    header = storage.header(key)
    check_size(header.width, header.height, max_pixels, storage.locate(key))
    return storage.read(key)


def _convert(gt_store: Storage, key: str, name: str, inputs: Inputs, max_pixels: int) -> Converted:
    gt, multiple = _read(gt_store, key, max_pixels), math.lcm(*inputs)
    if min(gt.pixels.shape[:2]) < multiple:
        raise UserError(f"Cannot use {gt_store.locate(key)}: a side is under {multiple} pixels.")
    (h, w), kept = gt.pixels.shape[:2], trim(gt.opaque(), multiple)
    entries, transparent = {gt_subfolder(True): [Entry.raw(name, kept)]}, gt.transparent
    for scale, (storage, partners) in inputs.items():
        small = _read(storage, partners[key], max_pixels)
        if small.pixels.shape[:2] != (h // scale, w // scale):
            raise UserError(
                f"The scale is {scale}, but {gt_store.locate(key)} is {w}x{h} and its input "
                f"{storage.locate(partners[key])} is {small.pixels.shape[1]}x{len(small.pixels)}."
            )
        pixels = small.opaque()[: kept.shape[0] // scale, : kept.shape[1] // scale]
        entries[lq_subfolder(scale, True)] = [Entry.raw(name, pixels)]
        transparent |= small.transparent
    notes = [OVER_WHITE] if transparent else []
    return entries, notes + ([FIRST_ONLY] if gt_store.header(key).has_further_images else [])
