"""Writing that leaves either the whole result or nothing."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lmlt_arch.common.errors import UserError

STAGING_PREFIX = ".partial-"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A scratch folder on the same file system as `folder`, so that a rename publishes from it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as scratch,
        _in_use(Path(scratch)),
    ):
        yield Path(scratch)


def clear_leftovers(folder: Path) -> None:
    """Removes the scratch folders of processes that were killed."""
    for scratch in folder.glob(f"{STAGING_PREFIX}*"):
        if scratch.is_dir() and not scratch.is_symlink():
            with _in_use(scratch) as abandoned:
                pass
            if abandoned:
                shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _in_use(scratch: Path) -> Iterator[bool]:
    """Holds a lock that dies with its process, and tells whether it got it."""
    from filelock import FileLock  # slow to import, for `--help`

    lock = FileLock(scratch / ".lock", timeout=0)
    with suppress(OSError, NotImplementedError):  # taken, or a file system without locks
        lock.acquire()
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` once it is whole and on disk."""
    try:
        with staging(path.parent) as scratch:
            draft = scratch / path.name
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}") from error


def check_writable(folder: Path) -> None:
    """Whether files could be put there, by trying its nearest part that exists."""
    existing = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    try:
        os.rmdir(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=existing))
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None


def check_space(folder: Path, needed: int, what: str) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise UserError(
            f"{what} needs {needed / 1e6:,.0f} MB, "
            f"and the disk of {folder} has {free / 1e6:,.0f} MB free."
        )


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with atomic(path) as draft:
        draft.write_bytes(content)


def write_texts(texts: dict[Path, str], *, force: bool, dry_run: bool = False) -> list[Path]:
    """Write the files that differ, and return them. One edited file stops all, unless forced."""
    changed = [p for p in texts if not p.exists() or p.read_bytes() != texts[p].encode()]
    if not force and (edited := [str(path) for path in changed if path.exists()]):
        raise UserError(
            f"Nothing was written: {some(edited)} would be overwritten. Pass --force to allow that."
        )
    for path in [] if dry_run else changed:
        write_atomically(path, texts[path].encode())
    return changed


class Names:
    """Hands out each name once. Some file systems ignore case, so this does."""

    def __init__(self) -> None:
        self.copies: dict[str, int] = {}  # of each name that is taken: the last number tried

    def claim(self, wanted: str) -> str:
        """`wanted`, or else `wanted_2` and so on."""
        name, key = wanted, wanted.casefold()
        while name.casefold() in self.copies:
            self.copies[key] += 1
            name = f"{wanted}_{self.copies[key]}"
        self.copies[name.casefold()] = 1
        return name


def some(names: list[str], shown: int = 3) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
