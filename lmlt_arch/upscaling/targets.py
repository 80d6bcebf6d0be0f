"""Where each enlarged file goes."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import Names, check_writable, some
from lmlt_arch.images.finding import NotAnImage, find_pictures, none_found, real
from lmlt_arch.images.formats import FORMATS, format_of, has_image_suffix
from lmlt_arch.upscaling.marks import is_our_output
from lmlt_arch.videos.formats import CONTAINERS, is_video

SAME_FORMAT = "auto"


@dataclass(frozen=True)
class Naming:
    format: str = "png"  # a key of FORMATS, or SAME_FORMAT
    ending: str = ""  # after the stem

    def suffix(self, source: Path) -> str:
        if is_video(source):
            return source.suffix if source.suffix.lower() in CONTAINERS else ".mkv"
        if self.format == SAME_FORMAT:
            return source.suffix if format_of(source) else ".jpg"  # a phone's HEIC
        return FORMATS[self.format].suffixes[0]


@dataclass
class Plan:
    targets: dict[Path, Path] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)  # one for each input that has no target
    notes: list[str] = field(default_factory=list)
    skipped: int = 0


def plan_outputs(inputs: list[Path], out: Path, naming: Naming, skip_existing: bool) -> Plan:
    """No two inputs land on one output, and none on an input or on the user's file beside one."""
    plan = Plan()
    names_a_file = (has_image_suffix(out) or is_video(out)) and not out.is_dir()
    if named := (len(inputs) == 1 and inputs[0].is_file() and names_a_file):
        plan.targets = dict.fromkeys(_find(inputs[0], plan), out)
        _check_suffix(inputs[0], out)
    elif out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and -o needs a folder here.")
    else:
        plan.targets = _spread(inputs, out, naming, plan)
    if not plan.targets:
        raise none_found(inputs, plan.notes + plan.refusals)
    _check_no_input_is_lost(plan.targets)
    input_folders = set() if named else {real(source.parent) for source in plan.targets}
    for source, target in list(plan.targets.items()):
        if refusal := _in_the_way(target, input_folders):
            plan.refusals.append(
                f"Cannot enlarge {source}: {refusal}. Use --suffix, or another -o."
            )
            del plan.targets[source]
        elif skip_existing and target.exists():
            plan.skipped += 1
            del plan.targets[source]
    for folder in {target.parent for target in plan.targets.values()}:
        check_writable(folder)
    return plan


def _find(source: Path, plan: Plan) -> list[Path]:
    """A video takes long, so one is taken only by name."""
    if is_video(source) and source.is_file():
        return [source]
    if os.path.isdir(source) and (video := next(filter(is_video, source.glob("*")), None)):
        plan.notes.append(f"To enlarge a video such as {video}, name it.")
    try:
        return find_pictures(source, plan.notes)
    except NotAnImage as error:
        plan.refusals.append(str(error))
        return []


def _check_suffix(source: Path, out: Path) -> None:
    if is_video(source) and out.suffix.lower() not in CONTAINERS:
        raise UserError(f"Cannot write {out}: a video is written as {', '.join(CONTAINERS)}.")
    if not is_video(source) and not format_of(out):
        raise UserError(f"Cannot write {out}: an image is written as {', '.join(FORMATS)}.")


def _check_no_input_is_lost(targets: dict[Path, Path]) -> None:
    originals = {_identity(source) for source in targets if source.exists()}
    if clashes := [str(t) for t in targets.values() if t.exists() and _identity(t) in originals]:
        raise UserError(
            f"Nothing was written: {some(clashes)} would overwrite input. "
            "Use --suffix, or another -o."
        )


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _in_the_way(target: Path, input_folders: set[Path]) -> str | None:
    if target.is_dir():
        return f"{target} is a folder"
    if (
        os.path.lexists(target)
        and real(target.parent) in input_folders
        and not is_our_output(target)
    ):
        return f"{target} is there already, and does not bear this command's mark"
    return None


def _spread(inputs: list[Path], out: Path, naming: Naming, plan: Plan) -> dict[Path, Path]:
    stems: dict[Path, str] = {}
    real_out = real(out)
    for source in inputs:
        may_hold_out = source.is_dir() and not real(source).is_relative_to(real_out)
        folder = out / source.resolve().name if source.is_dir() and len(inputs) > 1 else out
        for file in _find(source, plan):
            if not (may_hold_out and real(file.parent).is_relative_to(real_out)):
                relative = file.relative_to(source) if source.is_dir() else Path(file.name)
                stems.setdefault(file, f"{folder / relative.with_suffix('')}{naming.ending}")
    wanted = {real(Path(stem + naming.suffix(file))) for file, stem in stems.items()}
    unnamed = sorted(stems.keys() - set(inputs))
    earlier = [file for file in unnamed if real(file) in wanted and is_our_output(file)]
    if earlier:
        plan.notes.append(f"Passed over earlier outputs: {some(list(map(str, earlier)))}.")
    for file in earlier:
        del stems[file]
    names = {suffix.lower(): Names() for suffix in map(naming.suffix, stems)}
    return {
        file: Path(names[naming.suffix(file).lower()].claim(stem) + naming.suffix(file))
        for file, stem in stems.items()
    }
