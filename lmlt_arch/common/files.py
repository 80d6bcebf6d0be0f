"""Writes files so that each is complete or absent, and none is replaced without --force."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lmlt_arch.common.errors import UserError, first_few

PARTIAL_PREFIX = ".lmlt-arch-partial-"
LEASE_SECONDS = 60


@contextmanager
def _system_lock(path: Path, timeout: float = 0) -> Iterator[bool]:
    """Holds a lock that dies with its process. It raises TimeoutError if another holds it.

    On a file system without locks, it yields False and protects nothing.
    """
    from filelock import FileLock, Timeout  # too slow to import for `--help`

    lock = FileLock(path, timeout=timeout, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise
    except (OSError, NotImplementedError):
        pass
    try:
        yield lock.is_locked
    finally:
        _remove(path)  # first, or the next holder's file would be removed
        lock.release()


@contextmanager
def file_lock(path: Path, timeout: float = 0) -> Iterator[None]:
    """Holds a lock, or raises TimeoutError if another process holds it.

    On a file system without locks, it holds a lease: a file that its process keeps touching. That
    ends with the process, or for another machine once it is older than `LEASE_SECONDS`.
    """
    from filelock import SoftFileLease, Timeout

    with _system_lock(path, timeout) as is_locked, ExitStack() as stack:
        if not is_locked:
            lease = SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, timeout=timeout)
            try:
                stack.enter_context(lease)
            except Timeout:
                raise
            except OSError:  # the folder cannot be written, which the caller reports
                pass
        yield


@contextmanager
def _partial(folder: Path) -> Iterator[Path]:
    """Yields an unused name in `folder`, and at the end removes whatever still has that name."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"
    lock = Path(f"{path}.lock")
    lock.touch()  # raises the real cause, where filelock might retry until its timeout
    # The lock keeps `clear_leftovers` away. That may itself hold a new lock for a moment.
    with _system_lock(lock, timeout=10):
        try:
            yield path
        finally:
            _remove(path)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def clear_leftovers(folder: Path) -> None:
    """Removes the partial files of processes that were killed, and their locks."""
    name = PARTIAL_PREFIX + "[0-9a-f]" * 32
    locked = {lock.with_suffix("") for lock in folder.glob(f"{name}.lock")}
    for path in locked.union(folder.glob(name)):
        with suppress(TimeoutError), _system_lock(Path(f"{path}.lock")) as abandoned:
            if abandoned:
                _remove(path)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder inside `folder`, so that a rename can publish its content."""
    clear_leftovers(folder)
    with _partial(folder) as scratch:
        scratch.mkdir()
        yield scratch


@contextmanager
def atomic(path: Path, replace: bool = True) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` once it is complete and on disk."""
    try:
        with _partial(path.parent) as draft:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            refuse_existing([path], force=replace)  # it may have appeared during the work
            with suppress(OSError):  # there is no old file, or the file system has no modes
                shutil.copymode(path, draft)
            draft.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}") from error


def write_atomically(path: Path, content: bytes | memoryview, replace: bool = True) -> None:
    with atomic(path, replace) as draft:
        draft.write_bytes(content)


def refuse_existing(paths: Iterable[Path], force: bool, advice: str = "") -> None:
    taken = [str(path) for path in paths if os.path.lexists(path)]
    if taken and not force:
        raise UserError(
            f"{first_few(taken)} would be overwritten. Pass --force to allow that{advice}."
        )


def check_outputs(
    paths: Iterable[Path | None], force: bool, inputs: Iterable[Path] = (), advice: str = ""
) -> None:
    """Refuses outputs before the work starts. Even with `force`, none may replace an input."""
    outputs = [path for path in paths if path is not None]
    originals = {_identity(path) for path in inputs if path.exists()}
    lost = [str(path) for path in outputs if path.exists() and _identity(path) in originals]
    if lost:
        raise UserError(f"{first_few(lost)} would overwrite input. Choose another output.")
    folders = [str(path) for path in outputs if path.is_dir()]
    if folders:
        raise UserError(f"Cannot write {folders[0]}: it is a folder.")
    refuse_existing(outputs, force, advice)
    for folder in {path.parent for path in outputs}:
        _check_writable(folder)
        clear_leftovers(folder)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _check_writable(folder: Path) -> None:
    """Tries to write into the nearest part of `folder` that exists."""
    existing = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    try:
        with _partial(existing) as probe:
            probe.touch()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None


def check_space(folder: Path, needed: int, what: str) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise UserError(
            f"{what} needs {needed / 1e6:,.0f} MB, "
            f"and the disk of {folder} has {free / 1e6:,.0f} MB free."
        )


def write_files(
    files: Mapping[Path, str | bytes], *, force: bool, dry_run: bool = False
) -> list[Path]:
    """Writes and returns the files that differ. Without `force`, one edited file stops all."""
    contents = {path: it.encode() if isinstance(it, str) else it for path, it in files.items()}
    changed = [p for p in contents if not p.exists() or p.read_bytes() != contents[p]]
    refuse_existing(changed, force)
    if not dry_run:
        for path in changed:
            write_atomically(path, contents[path])
    return changed


class Names:
    """Hands out each name once. It ignores case, as some file systems do."""

    def __init__(self) -> None:
        self.copies: dict[str, int] = {}  # of each name that is taken: the last number tried

    def claim(self, wanted: str) -> str:
        """Returns `wanted`, or if that is taken, `wanted_2` and so on."""
        name = wanted
        key = wanted.casefold()
        while name.casefold() in self.copies:
            self.copies[key] += 1
            name = f"{wanted}_{self.copies[key]}"
        self.copies[name.casefold()] = 1
        return name
