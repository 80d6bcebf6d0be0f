"""Writing that leaves either the whole result or nothing."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lmlt_arch.common.errors import UserError

STAGING_PREFIX = ".partial-"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A scratch folder on the same file system as `folder`, so that a rename publishes from it."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as scratch:
        yield Path(scratch)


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


def write_atomically(path: Path, content: bytes) -> None:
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


def claim_name(wanted: str, taken: set[str]) -> str:
    """`wanted`, or else `wanted_2` and so on. It is added to `taken`."""
    name, copies = wanted, 1
    while name.casefold() in taken:  # some file systems ignore case
        copies += 1
        name = f"{wanted}_{copies}"
    taken.add(name.casefold())
    return name


def some(names: list[str], shown: int = 3) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
