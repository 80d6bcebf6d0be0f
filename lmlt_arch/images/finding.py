"""Finds the image files under a folder."""

import os
from collections import deque
from pathlib import Path

from lmlt_arch.common.errors import UserError, first_few
from lmlt_arch.images.formats import READ_NAMES, is_image

_NAMED = 20  # of the files that are skipped in one folder tree


class NotAnImage(UserError):
    """A file that the user named does not have the suffix of an image."""


def real(path: Path) -> Path:
    """Resolves links. Unlike `Path.resolve`, it does not fail on a loop."""
    return Path(os.path.realpath(path))


def find_images(source: Path, notes: list[str]) -> list[Path]:
    """Returns the file itself, or the images anywhere under a folder, in a fixed order.

    Hidden folders hold thumbnails, editors' copies and unfinished output, so they are not read.
    Links to folders are followed. `notes` tells what else was skipped.
    """
    if not source.exists():
        cause = " It is a link that loops, or leads nowhere." if source.is_symlink() else ""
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
        place = real(folder)
        if place in seen or _is_link_to_ancestor(folder, source):
            notes.append(f"Skipped {folder}: {_skip_reason(folder, seen)}.")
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
                notes.append(f"Skipped {path}: the link loops, or leads nowhere.")
            else:
                others.append(path)
    notes += not_images([str(path) for path in sorted(others)])
    return sorted(found)


def not_images(names: list[str]) -> list[str]:
    """Returns a note that counts and names these skipped files, if there are any."""
    count = f"{len(names):,} files that are" if len(names) > 1 else "1 file that is"
    return [f"Skipped {count} not {READ_NAMES}: {first_few(names, _NAMED)}."] if names else []


def none_found(sources: list[Path], notes: list[str]) -> UserError:
    return UserError("\n".join([f"There are no images in {first_few(sources)}.", *notes]))


def _listed(folder: Path, notes: list[str]) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except PermissionError:
        notes.append(f"Skipped {folder}: there is no permission to read it.")
        return []


def _is_link_to_ancestor(folder: Path, source: Path) -> bool:
    way = folder.parents[: len(folder.parts) - len(source.parts)]
    return folder.is_symlink() and any(real(step).is_relative_to(real(folder)) for step in way)


def _skip_reason(folder: Path, seen: dict[Path, Path]) -> str:
    earlier = seen.get(real(folder))
    if earlier and not folder.is_relative_to(earlier):
        return f"it is the same folder as {earlier}"
    return "the link loops back to a folder above it"


def images_in(sources: list[Path], notes: list[str]) -> list[Path]:
    """Returns each image of these files and folders once, and refuses a source without any."""
    files: dict[Path, Path] = {}
    for source in sources:
        found = find_images(source, notes)
        if not found:
            raise none_found([source], notes)
        files |= {real(file): file for file in found}
    return list(files.values())
