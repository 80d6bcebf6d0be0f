"""Enlarging files and folders, with reading and writing overlapping the network."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import claim_name, some
from lmlt_arch.common.pipeline import ahead
from lmlt_arch.images.pictures import Picture, find_pictures, is_picture
from lmlt_arch.images.reading import read_picture
from lmlt_arch.images.writing import write_picture
from lmlt_arch.upscaling.pixels import upscale_pixels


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


def upscale_files(
    model: nn.Module, targets: dict[Path, Path], ensemble: bool, max_pixels: int
) -> Iterator[str | None]:
    """For each file: None once it is written, or why it was not."""
    reads = ahead(lambda file: read_picture(file, max_pixels=max_pixels), targets, threads=1)
    with ThreadPoolExecutor(1) as writer:
        writing = None
        for (file, target), read in zip(targets.items(), reads, strict=True):
            try:
                picture = read.result()
                picture = Picture(upscale_pixels(model, picture.pixels, ensemble), picture.profile)
            except UserError as error:
                yield str(error)
                continue
            except (MemoryError, torch.OutOfMemoryError):
                yield f"There is not enough memory to enlarge {file}."
                continue
            if writing:
                yield _failure(writing)
            writing = writer.submit(write_picture, picture, target)
        if writing:
            yield _failure(writing)


def _failure(writing: Future[None]) -> str | None:
    try:
        writing.result()
    except UserError as error:
        return str(error)
    return None
