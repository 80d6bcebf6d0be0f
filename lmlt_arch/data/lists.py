"""Reads a user's list of the images that belong to a set."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from lmlt_arch.common.errors import UserError, first_few
from lmlt_arch.data.publishing import lmdb_key
from lmlt_arch.data.readers import INDEX_LINE, is_lmdb, lmdb_headers, read_lines


def listed_lines(path: Path, is_name: Callable[[str], bool]) -> list[str]:
    """Returns the lines without their comments. A # inside the name of a file starts none."""
    lines = (line.strip() for line in read_lines(path))
    lines = (
        line if "#" not in line or is_name(line) else re.sub(r"(^|\s+)#.*", "", line)
        for line in lines
    )
    return [line for line in lines if line]


def listed_keys(root: Path, path: Path) -> list[str]:
    """Returns the keys in the folder or LMDB `root` that the list names, in the list's order."""
    find = _finder(root)
    names = map(_name_in, listed_lines(path, lambda line: bool(find(_name_in(line)))))
    found = {name: find(name) for name in names}
    missing = [name for name, keys in found.items() if not keys]
    if missing:
        raise UserError(
            f"{path} lists {first_few(missing)}, which {root} does not hold. "
            "Update that list, or remove its key."
        )
    return [key for keys in found.values() for key in keys]


def _name_in(line: str) -> str:
    """Returns the name on a line. BasicSR's lists give each image's shape after it."""
    match = INDEX_LINE.fullmatch(line)
    return match[1] if match else line


def _finder(root: Path) -> Callable[[str], list[str]]:
    if not is_lmdb(root):
        return lambda name: [name] if os.path.isfile(root / name) else []
    keys = lmdb_headers(root)
    tiles = defaultdict(list)
    for key in sorted(keys):  # a photo's name stands for all of its sub-images
        tiles[re.sub(r"_s[0-9]{3,}$", "", key)].append(key)

    def find(name: str) -> list[str]:
        if name.startswith("#"):  # a comment may end in the name of an image
            return []
        stem = Path(name).stem
        for key in (name, name.rpartition(".")[0], stem, lmdb_key(stem)):
            found = [key] if key in keys else tiles.get(key)
            if found:
                return found
        return []

    return find
