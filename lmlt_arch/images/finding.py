"""Finding the image files under a folder."""

import os
from collections import deque
from pathlib import Path

from lmlt_arch.common.errors import UserError, first_few
from lmlt_arch.images.formats import READ_NAMES, is_image

_NAMED = 20  # of the files that are passed over in one folder tree


class NotAnImage(UserError):
    """Of a file that was asked for by name."""


def real(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not fail on a loop of links."""
    return Path(os.path.realpath(path))


def find_images(source: Path, notes: list[str]) -> list[Path]:
    """The file itself, or the pictures anywhere under a folder, in a fixed order.

    Hidden folders hold thumbnails, editors' copies and unfinished output, so they are not read.
    Links to folders are followed. `notes` tells what else was passed over.
    """
    if not source.exists():
        cause = " It is a link that loops, or leads nowhere." * source.is_symlink()
        raise UserError(f"There is no file or folder {source}.{cause}")
    if not source.is_dir():
        if not is_image(f"named{source.suffix}"):
            raise NotAnImage(
                f"Cannot read {source}: its suffix is not that of a {READ_NAMES} file."
            )
        return [source]
    found: list[Path] = []
    others: list[Path] = []
    seen: dict[Path, Path] = {}
    folders = deque([source])  # links wait at the back, so that a folder goes by its own name
    while folders:
        folder = folders.popleft()
        if (place := real(folder)) in seen or _holds_the_way_to(folder, source):
            notes.append(f"Passed over {folder}: {_why_not(folder, seen)}.")
            continue
        seen[place] = folder
        for path in _listed(folder, notes):
            if path.name.startswith("."):
                continue
            if os.path.isdir(path):
                (folders.append if path.is_symlink() else folders.appendleft)(path)
            elif is_image(path.name):
                found.append(path)
            elif not os.path.exists(path):
                notes.append(f"Passed over {path}: the link loops, or leads nowhere.")
            else:
                others.append(path)
    notes += not_images([str(path) for path in sorted(others)])
    return sorted(found)


def not_images(names: list[str]) -> list[str]:
    """A note that counts and names them, if there are any."""
    count = f"{len(names):,} files that are" if len(names) > 1 else "1 file that is"
    return [f"Passed over {count} not {READ_NAMES}: {first_few(names, _NAMED)}."] * bool(names)


def none_found(sources: list[Path], notes: list[str]) -> UserError:
    return UserError(
        "\n".join([f"There are no images in {first_few(list(map(str, sources)))}.", *notes])
    )


def _listed(folder: Path, notes: list[str]) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except PermissionError:
        notes.append(f"Passed over {folder}: there is no permission to read it.")
        return []


def _holds_the_way_to(folder: Path, source: Path) -> bool:
    way = folder.parents[: len(folder.parts) - len(source.parts)]
    return folder.is_symlink() and any(real(step).is_relative_to(real(folder)) for step in way)


def _why_not(folder: Path, seen: dict[Path, Path]) -> str:
    earlier = seen.get(real(folder))
    if earlier and not folder.is_relative_to(earlier):
        return f"it is the same folder as {earlier}"
    return "the link loops back to a folder above it"
