"""Finds the input of each ground-truth image by its name."""

import os
import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple

from lmlt_arch.common.errors import UserError, first_few
from lmlt_arch.data.readers import LmdbReader, Reader

PLAIN = "{}"
_GT_MARK = re.compile(r"[-_.]?(H|HR|HQ|GT)$", re.IGNORECASE)


class Templates(NamedTuple):
    """The names of a pair without their extensions. `{}` stands for the part that they share."""

    gt: str = PLAIN
    lq: str = PLAIN


def pair_up(
    gt: Reader, keys: list[str], inputs: Reader, given: Templates, scale: int | None = None
) -> dict[str, str]:
    """Returns the key of the input for each ground truth among `keys`.

    In two LMDBs the keys are equal. In folders, the paths below the roots are, as far as the
    templates say. Without templates, the endings of the names are detected.
    """
    if not keys:
        raise UserError(f"There are no images in {gt.root}.")
    by_key = isinstance(gt, LmdbReader) and isinstance(inputs, LmdbReader)
    in_one_folder = gt.root.resolve() == inputs.root.resolve()
    names = inputs.keys()
    present = set(names)
    by_name = {inputs.name(key): key for key in names}
    # A list may name ground truth in subfolders, whose inputs lie in one folder.
    name_of = gt.name if by_key or any("/" in name for name in by_name) else gt.stem
    templates = Templates() if by_key else given
    if given == Templates() and not by_key:
        templates = _detect(list(map(name_of, keys)), set(by_name), in_one_folder, scale)
    wanted = _wanted_inputs(keys, name_of, templates)
    if in_one_folder and templates.gt != templates.lq:
        taken = set(wanted.values())
        wanted = {key: name for key, name in wanted.items() if name_of(key) not in taken}
    if not wanted:
        raise UserError(f"No image in {gt.root} has a name like '{templates.gt}'.")
    owners = {name: key for key, name in wanted.items()}
    for key, name in wanted.items():
        if gt.name(key) != gt.name(owners[name]):
            raise UserError(
                f"{key} and {owners[name]} would share the input {name}.* in {inputs.root}."
            )
    lonely = [key for key, name in wanted.items() if name not in by_name]
    if lonely:
        hint = "" if by_key else f" filename_tmpl '{templates.lq}' asks for {wanted[lonely[0]]}.*"
        hint += f"; the folder starts with {names[0]}." if names and not by_key else ""
        raise UserError(f"{inputs.root} has no input for {first_few(lonely)}.{hint}")
    same_kind = {key: name + os.path.splitext(key)[1] for key, name in wanted.items()}
    return {
        key: same_kind[key] if same_kind[key] in present and not by_key else by_name[name]
        for key, name in wanted.items()
    }


def unpaired_notes(keys: list[str], pairs: dict[str, str]) -> list[str]:
    """Returns a note on the images that are neither a ground truth nor an input, if any are."""
    left = sorted(set(keys).difference(pairs, pairs.values()))
    return [f"Skipped {first_few(left)}, whose names fit no pair."] if left else []


def _wanted_inputs(
    keys: list[str], name_of: Callable[[str], str], templates: Templates
) -> dict[str, str]:
    pattern = re.compile(re.escape(templates.gt).replace(r"\{\}", "(.+)"), re.DOTALL)
    wanted = {}
    if pattern.groups != 1:
        raise UserError(f"filename_tmpl_gt '{templates.gt}' must have {PLAIN} in it once.")
    for key in keys:
        folder, name = posixpath.split(name_of(key))
        shared = pattern.fullmatch(name)
        if shared:
            wanted[key] = posixpath.join(folder, templates.lq.replace(PLAIN, shared[1]))
    return wanted


def _detect(gt: list[str], lq: set[str], in_one_folder: bool, scale: int | None) -> Templates:
    """Returns the two endings, such as H and L or nothing and x4, that make the most pairs."""
    if not in_one_folder and lq.issuperset(gt):
        return Templates()
    counts = {}
    for mark in {"", *(found[0] for found in map(_GT_MARK.search, gt) if found)}:
        shared = [name.removesuffix(mark) for name in gt if name.endswith(mark)]
        if len(shared) < len(gt) and not in_one_folder:  # that would leave images out
            continue
        longest = sorted(shared, key=len)[-3:]  # a short name such as 1 starts many others
        endings = {name[len(s) :] for s in longest for name in lq if name.startswith(s)}
        for ending in endings - ({mark} if in_one_folder else set()):
            count = sum(name + ending in lq for name in shared)
            if "/" not in ending and count * (2 if in_one_folder else 1) >= len(gt) / 2:
                counts[Templates(PLAIN + mark, PLAIN + ending)] = count
    best = [templates for templates, count in counts.items() if count == max(counts.values())]
    best = [templates for templates in best if templates.lq.endswith(str(scale))] or best
    if len(best) > 1:
        choices = " or ".join(sorted(f"'{templates.lq}'" for templates in best)[:3])
        raise UserError(f"The inputs could be named {choices}. Say which with filename_tmpl.")
    marked = [name for name in gt if _GT_MARK.search(name)]
    if in_one_folder and not best and len(gt) / 4 <= len(marked) < len(gt):
        raise UserError(  # each image would otherwise be its own input
            f"The names of the inputs for {first_few(marked)} have no one ending. Name a folder "
            "with one scale in it, or set filename_tmpl and filename_tmpl_gt."
        )
    return best[0] if best else Templates()
