"""Where each enlarged file goes."""

from pathlib import Path

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import claim_name, some
from lmlt_arch.images.finding import find_pictures
from lmlt_arch.images.formats import is_picture


def plan_outputs(inputs: list[Path], out: Path, suffix: str) -> dict[Path, Path]:
    """Where each input goes. No two land on one output, and none on an input."""
    if len(inputs) == 1 and inputs[0].is_file() and is_picture(out.name) and not out.is_dir():
        targets = dict.fromkeys(find_pictures(inputs[0]), out)
    elif out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and -o needs a folder here.")
    else:
        targets = _spread(inputs, out, suffix)
    if not targets:
        raise UserError(f"There are no images in {some([str(source) for source in inputs])}.")
    originals = {_identity(source) for source in targets if source.exists()}
    if clashes := [str(t) for t in targets.values() if t.exists() and _identity(t) in originals]:
        raise UserError(
            f"Nothing was written: {some(clashes)} would overwrite input. Use another -o."
        )
    return targets


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _spread(inputs: list[Path], out: Path, suffix: str) -> dict[Path, Path]:
    targets: dict[Path, Path] = {}
    taken: set[str] = set()
    for source in inputs:
        nested = source.is_dir() and source.resolve() in out.resolve().parents
        for file in find_pictures(source):
            if file in targets or (nested and out.resolve() in file.resolve().parents):
                continue  # named twice, or the output of an earlier call
            relative = file.relative_to(source) if source.is_dir() else Path(file.name)
            folder = out / source.resolve().name if source.is_dir() and len(inputs) > 1 else out
            stem = str(folder / relative.with_suffix(""))
            targets[file] = Path(claim_name(stem, taken) + suffix)
    return targets
