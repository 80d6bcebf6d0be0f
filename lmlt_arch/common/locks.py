"""One writer for a folder."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lmlt_arch.common.errors import UserError

LOCK_NAME = ".lock"


def refuse_if_held(folder: Path) -> None:
    """Writes nothing."""
    with suppress(OSError), (folder / LOCK_NAME).open("rb") as file:
        _lock(file.fileno(), folder, "F_TEST")


@contextmanager
def held(folder: Path, wait: bool = False) -> Iterator[None]:
    """A POSIX lock: it dies with its process, since forked loader workers do not inherit it."""
    path = folder / LOCK_NAME
    while True:
        with _open_lock_file(path) as file:
            _lock(file.fileno(), folder, "F_LOCK" if wait else "F_TLOCK")
            if _is_at(file.fileno(), path):  # else its last holder has moved or removed it
                try:
                    yield
                finally:
                    with suppress(OSError):
                        if _is_at(file.fileno(), path):
                            path.unlink()
                return


def _open_lock_file(path: Path) -> BinaryIO:
    """Makes the file's folder too, which the last holder may remove again at any moment."""
    folder = path.parent
    folder.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with suppress(FileExistsError):  # `exist_ok` looks again, and fails if it is gone by then
            folder.mkdir()
        try:
            return path.open("ab")
        except FileNotFoundError:
            if folder.is_symlink():  # it leads nowhere, so trying again cannot help
                raise


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _lock(descriptor: int, folder: Path, command: str) -> None:
    if not hasattr(os, "lockf"):  # Windows, which refuses to move a folder that is in use
        return
    try:
        os.lockf(descriptor, getattr(os, command), 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):  # others: a file system without locks
            raise UserError(
                f"Another run is using {folder}. Stop it first, or change `name`."
            ) from None
