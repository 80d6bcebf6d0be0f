"""Where each enlarged file goes."""

from pathlib import Path

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import Names, some
from lmlt_arch.images.finding import find_pictures, none_found, real
from lmlt_arch.images.formats import is_picture


def plan_outputs(inputs: list[Path], out: Path, suffix: str, notes: list[str]) -> dict[Path, Path]:
    """Where each input goes. No two land on one output, and none on an input."""
    if len(inputs) == 1 and inputs[0].is_file() and is_picture(out.name) and not out.is_dir():
        targets = dict.fromkeys(find_pictures(inputs[0], notes), out)
    elif out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and -o needs a folder here.")
    else:
        targets = _spread(inputs, out, suffix, notes)
    if not targets:
        raise none_found(inputs, notes)
    originals = {_identity(source) for source in targets if source.exists()}
    if clashes := [str(t) for t in targets.values() if t.exists() and _identity(t) in originals]:
        raise UserError(
            f"Nothing was written: {some(clashes)} would overwrite input. Use another -o."
        )
    return targets


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _spread(inputs: list[Path], out: Path, suffix: str, notes: list[str]) -> dict[Path, Path]:
    targets: dict[Path, Path] = {}
    names, real_out = Names(), real(out)
    for source in inputs:
        may_hold_out = source.is_dir() and not real(source).is_relative_to(real_out)
        for file in find_pictures(source, notes):
            if file in targets or (may_hold_out and real(file.parent).is_relative_to(real_out)):
                continue  # named twice, or the output of an earlier call
            relative = file.relative_to(source) if source.is_dir() else Path(file.name)
            folder = out / source.resolve().name if source.is_dir() and len(inputs) > 1 else out
            stem = str(folder / relative.with_suffix(""))
            targets[file] = Path(names.claim(stem) + suffix)
    return targets
