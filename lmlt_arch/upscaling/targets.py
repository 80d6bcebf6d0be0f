"""Decides where each upscaled file goes."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from lmlt_arch.common.errors import UserError, first_few
from lmlt_arch.common.files import check_outputs
from lmlt_arch.images.finding import NotAnImage, find_images, none_found, real
from lmlt_arch.images.formats import FORMATS, format_of, has_image_suffix
from lmlt_arch.videos.formats import CONTAINERS, is_video

SAME_FORMAT = "auto"


@dataclass(frozen=True)
class Naming:
    format: str | None  # a key of FORMATS, SAME_FORMAT, or None for one that loses nothing
    ending: str = ""  # after the stem

    def output(self, source: Path, base: Path) -> Path:
        """`base` is the output's path without its ending and its extension."""
        return Path(f"{base}{self.ending}{self._extension(source)}")

    def _extension(self, source: Path) -> str:
        if is_video(source):
            return source.suffix if source.suffix.lower() in CONTAINERS else ".mkv"
        if self.format == SAME_FORMAT:
            return source.suffix if format_of(source) else ".jpg"  # a phone's HEIC
        return FORMATS[self.format or ("tif" if _is_stack(source) else "png")].suffixes[0]


def _is_stack(source: Path) -> bool:
    if format_of(source) is FORMATS["tif"]:
        from lmlt_arch.images.reading import read_header  # it is slow to import

        with suppress(UserError):  # reported when the file's turn comes
            header = read_header(source)
            return header.frames > 1 and header.plays is None
    return False


@dataclass
class Plan:
    targets: dict[Path, Path] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)  # one for each input that has no target
    notes: list[str] = field(default_factory=list)
    skipped: int = 0


def plan_outputs(
    inputs: list[Path], out: Path, naming: Naming, skip_existing: bool, force: bool
) -> Plan:
    """Gives each input an output of its own, and refuses to replace a file unless forced."""
    plan = Plan()
    if not out.is_dir() and (has_image_suffix(out) or is_video(out)):
        if len(inputs) > 1 or inputs[0].is_dir():
            raise UserError(f"{out} names one file. For a folder or several inputs, name a folder.")
        plan.targets = dict.fromkeys(_find(inputs[0], plan), out)
        _check_suffix(inputs[0], out)
    elif out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and -o needs a folder here.")
    else:
        plan.targets = _in_folder(inputs, out, naming, skip_existing, plan)
    if not plan.targets:
        raise none_found(inputs, plan.notes + plan.refusals)
    sources = list(plan.targets)
    if skip_existing:
        for source, target in list(plan.targets.items()):
            if target.is_file() and real(target) != real(source):
                plan.skipped += 1
                del plan.targets[source]
    check_outputs(plan.targets.values(), force, sources, ", or --skip-existing")
    return plan


def _find(source: Path, plan: Plan) -> list[Path]:
    """Lists the files to upscale. A video takes long, so it is taken only if it is named."""
    if is_video(source) and source.is_file():
        return [source]
    video = next(filter(is_video, source.glob("*")), None) if os.path.isdir(source) else None
    if video:
        plan.notes.append(f"To upscale a video such as {video}, name it.")
    try:
        return find_images(source, plan.notes)
    except NotAnImage as error:
        plan.refusals.append(str(error))
        return []


def _check_suffix(source: Path, out: Path) -> None:
    if is_video(source) and out.suffix.lower() not in CONTAINERS:
        raise UserError(f"Cannot write {out}: a video is written as {', '.join(CONTAINERS)}.")
    if not is_video(source) and not format_of(out):
        raise UserError(f"Cannot write {out}: an image is written as {', '.join(FORMATS)}.")


def _in_folder(
    inputs: list[Path], out: Path, naming: Naming, skip_existing: bool, plan: Plan
) -> dict[Path, Path]:
    folders: dict[Path, Path] = {}  # where the output of each file goes
    real_out = real(out)
    earlier = []
    for source in inputs:
        may_hold_out = source.is_dir() and not real(source).is_relative_to(real_out)
        top = out / source.resolve().name if source.is_dir() and len(inputs) > 1 else out
        for file in _find(source, plan):
            if may_hold_out and real(file.parent).is_relative_to(real_out):
                earlier.append(file)
            else:
                below = file.parent.relative_to(source) if source.is_dir() else ""
                folders.setdefault(file, top / below)
    earlier += _earlier_outputs(folders, naming, set(inputs), skip_existing)
    if earlier:
        plan.notes.append(f"Skipped as earlier outputs: {first_few(earlier)}.")
    for file in earlier:
        folders.pop(file, None)
    return _distinct_outputs(folders, naming, plan)


def _earlier_outputs(
    folders: dict[Path, Path], naming: Naming, named: set[Path], skip_existing: bool
) -> list[Path]:
    """Lists the files that were found where the output of another input goes, in any format."""
    places = {folder: real(folder) for folder in {*folders.values(), *(f.parent for f in folders)}}
    owners = defaultdict(set)
    for file, folder in folders.items():
        for name in (file.stem, file.name):
            owners[places[folder] / f"{name}{naming.ending}"].add(file)
    earlier = []
    for file in sorted(folders.keys() - named):
        others = sorted(owners[places[file.parent] / file.stem] - {file})
        if others:
            base = file.with_suffix("")
            if naming.ending or (skip_existing and naming.output(others[0], base) == file):
                earlier.append(file)
            elif not (skip_existing and naming.output(file, base) in others):
                raise UserError(
                    f"Of {file} and {others[0]}, one may be the other's output or an original. "
                    "Use --suffix, or another -o."
                )
    return earlier


def _distinct_outputs(folders: dict[Path, Path], naming: Naming, plan: Plan) -> dict[Path, Path]:
    """Inputs that would share a name all keep more of their own: a.jpg gives a.jpg.png.

    Numbers would not do, as they move to other files when an input is added.
    """
    targets = {file: naming.output(file, folder / file.stem) for file, folder in folders.items()}
    while True:
        renamed = {}
        for group in _sharing_a_name(targets):
            for file, base in _from_their_common_folder(group).items():
                longer = naming.output(file, folders[file] / base)
                if len(str(longer)) > len(str(targets[file])):
                    renamed[file] = longer
        if not renamed:
            break
        targets |= renamed
        shown = first_few([f"{file} as {target}" for file, target in renamed.items()])
        plan.notes.append(f"Inputs that would share an output get longer names: {shown}.")
    for group in _sharing_a_name(targets):
        for file in group:
            plan.refusals.append(
                f"Cannot upscale {file}: another input would also be written as "
                f"{targets.pop(file)}, but for upper and lower case. Rename one of them."
            )
    return targets


def _sharing_a_name(targets: dict[Path, Path]) -> list[list[Path]]:
    groups = defaultdict(list)
    for file, target in targets.items():
        groups[str(target).casefold()].append(file)  # some file systems ignore case
    return [group for group in groups.values() if len(group) > 1]


def _from_their_common_folder(files: list[Path]) -> dict[Path, str]:
    common = os.path.commonpath([os.path.abspath(file.parent) for file in files])
    return {file: os.path.relpath(file, common) for file in files}
