"""A run's folder: its lock, and moving aside the files that a run would mix with its own."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from basicsr.utils import get_time_str

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import file_lock
from lmlt_arch.weights.run_records import best_record


def _lock_file(folder: Path) -> Path:
    """The lock lies beside the folder, since a new run moves the folder."""
    return folder.with_name(f".{folder.name}.lock")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:  # a check that another command is making holds the lock for a moment
            stack.enter_context(file_lock(_lock_file(folder), timeout=0.5))
        except TimeoutError:
            advice = "Stop it first, or change `name`."
            raise UserError(f"Another run is using {folder}. {advice}") from None
        yield


def check_folder(folder: Path) -> None:
    """Refuses a folder that a live run is using, or that cannot be written."""
    if folder.exists():
        with locked(folder):
            pass
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UserError(f"The run cannot write to {folder}: {existing} is read-only, or no folder.")


def archive(folder: Path) -> None:
    """Moves a folder aside as BasicSR does, unless it is absent or empty."""
    if folder.exists() and any(folder.iterdir()):
        target = folder.rename(dated(folder.with_name(f"{folder.name}_archived")))
        print(f"Path already exists. Rename it to {target}", flush=True)


def dated(path: Path, suffix: str = "") -> Path:
    """Returns an unused name made of this one and the time."""
    stem = f"{path.name}_{get_time_str()}"
    names = (stem + suffix if n == 1 else f"{stem}_{n}{suffix}" for n in count(1))
    return next(place for place in map(path.with_name, names) if not place.exists())


def abandon_after(folder: Path, iteration: int) -> None:
    """Moves later files aside. --auto_resume would find them, and new ones would overwrite them."""
    target = dated(folder / "abandoned")
    for part in ("training_states", "models"):  # in this order, so a state never lacks its weights
        (target / part).mkdir(parents=True)
        for path in list((folder / part).iterdir()):
            if _is_later(path, iteration):
                path.rename(target / part / path.name)


def _is_later(path: Path, iteration: int) -> bool:
    found = re.fullmatch(r"(?:net_.+_)?([0-9]+|latest|best)\.(?:pth|state)", path.name)
    if found and found[1] == "best":
        return best_record(path).get("iter", 0) > iteration
    return bool(found and (found[1] == "latest" or int(found[1]) > iteration))
