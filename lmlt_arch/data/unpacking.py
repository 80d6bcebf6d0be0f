"""Taking one folder out of an archive."""

import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import check_space

Member = tuple[str, int, Callable[[], Any]]  # a plain file's name, its size, and what opens it


def unpack(archive: Path, folder: str, target: Path, scratch: Path) -> list[str]:
    """Adds the files of `folder` that `target` lacks, and returns the names of them all."""
    with _members(archive) as members:
        wanted = {
            str(path.relative_to(folder)): (size, opener)
            for name, size, opener in members
            if (path := PurePosixPath(name)).is_relative_to(folder) and ".." not in path.parts
        }
        if not wanted:
            raise UserError(f"{archive} holds no folder {folder}. Unpack it into {target} by hand.")
        missing = {name: entry for name, entry in wanted.items() if not (target / name).exists()}
        check_space(scratch, sum(size for size, _ in missing.values()), f"Unpacking {folder}")
        for name, (_, opener) in missing.items():
            (draft := scratch / "new" / name).parent.mkdir(parents=True, exist_ok=True)
            with opener() as packed, draft.open("wb") as file:
                shutil.copyfileobj(packed, file)
        if missing:
            _merge(scratch / "new", target)
    return list(wanted)


@contextmanager
def _members(archive: Path) -> Iterator[list[Member]]:
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            files = (each for each in zipped.infolist() if not each.is_dir())
            yield [(each.filename, each.file_size, partial(zipped.open, each)) for each in files]
    else:
        with tarfile.open(archive) as tarred:
            entries = (each for each in tarred if each.isfile() or each.islnk())
            yield [(each.name, each.size, partial(tarred.extractfile, each)) for each in entries]


def _merge(new: Path, target: Path) -> None:
    """Moves in what is not there yet. What the user already has stays."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(new, target)
    elif new.is_dir():
        for child in new.iterdir():
            _merge(child, target / child.name)
