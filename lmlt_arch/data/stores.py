"""The two forms of a data set, read and written: a folder of images, and BasicSR's LMDB layout.

Both tell sizes without decoding.
"""

import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import lmdb

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.images.formats import PNG_SIGNATURE, is_picture
from lmlt_arch.images.pictures import Picture
from lmlt_arch.images.reading import read_header, read_picture

PNG_COMPRESSION = 1

_INDEX_LINE = re.compile(r"(.+?)(?: \((\d+), ?(\d+)(?:, ?(\d+))?\).*)?")
# LMDB lets a process open a database once.
_environments: dict[tuple[int, int], lmdb.Environment] = {}


class Header(NamedTuple):
    height: int
    width: int
    alpha: bool = False


def read_index(path: Path) -> dict[str, Header | None]:
    """The file names in a meta_info file, with their sizes where it gives them."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from None
    matches = filter(None, (_INDEX_LINE.fullmatch(line.strip()) for line in lines))
    return {m[1]: Header(int(m[2]), int(m[3]), m[4] == "4") if m[2] else None for m in matches}


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def keys(self) -> list[str]:
        return sorted(name for name in os.listdir(self.root) if is_picture(name))

    def locate(self, key: str) -> str:
        return os.path.join(self.root, key)

    def read(self, key: str) -> Picture:
        return read_picture(self.root / key)

    def header(self, key: str) -> Header:
        path = self.locate(key)
        # PNG by hand: it is ten times as fast as Pillow, and its last chunk shows a cut-off file.
        with open(path, "rb", buffering=0) as file:
            start = file.read(26)
            if len(start) == 26 and start.startswith(PNG_SIGNATURE):
                file.seek(-8, os.SEEK_END)
                if file.read(4) != b"IEND":
                    self.read(key)
                width, height, _, colour_type = struct.unpack(">IIBB", start[16:])
                return Header(height, width, colour_type in (4, 6))
        return Header(*read_header(Path(path)))


class Database:
    def __init__(self, root: Path) -> None:
        self.root = root
        index = read_index(root / "meta_info.txt")
        self.headers = {name.rpartition(".")[0] or name: size for name, size in index.items()}
        status = (root / "data.mdb").stat()
        self.identity = (status.st_dev, status.st_ino)
        environment = self._environment()
        if status.st_size < environment.info()["last_pgno"] * environment.stat()["psize"]:
            raise UserError(f"{root / 'data.mdb'} is cut short. Copy or prepare it again.")
        if environment.stat()["entries"] < len(index):
            raise UserError(f"{root} holds fewer images than its meta_info.txt lists.")

    def _environment(self) -> lmdb.Environment:
        if self.identity not in _environments:
            try:
                _environments[self.identity] = lmdb.open(
                    str(self.root), readonly=True, lock=False, readahead=False
                )
            except lmdb.Error as error:
                raise UserError(f"Cannot open {self.root}: {first_line(error)}") from None
        return _environments[self.identity]

    def keys(self) -> list[str]:
        return sorted(self.headers)

    def locate(self, key: str) -> str:
        return os.path.join(self.root, f"{key}.png")

    def read(self, key: str) -> Picture:
        with self._environment().begin() as transaction:
            content = transaction.get(key.encode())
        if content is None:
            raise UserError(f"{self.root} lists {key}, but does not hold it.")
        return read_picture(content, self.locate(key))

    def header(self, key: str) -> Header:
        return self.headers[key] or Header(*self.read(key).pixels.shape[:2])


def open_storage(root: Path) -> Folder | Database:
    return Database(root) if (root / "data.mdb").exists() else Folder(root)


@dataclass(frozen=True)
class Entry:
    name: str
    png: bytes
    shape: tuple[int, ...]


class FolderStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True)

    def add(self, entries: list[Entry]) -> None:
        for entry in entries:
            (self.path / f"{entry.name}.png").write_bytes(entry.png)

    def close(self) -> None:
        pass


class LmdbStore:
    def __init__(self, path: Path) -> None:
        self.environment = lmdb.open(str(path), map_size=1 << 24, sync=False)
        self.index = (path / "meta_info.txt").open("w", encoding="ascii", newline="\n")

    def add(self, entries: list[Entry]) -> None:
        while True:
            try:
                with self.environment.begin(write=True) as transaction:
                    for entry in entries:
                        transaction.put(entry.name.encode(), entry.png)
                break
            except lmdb.MapFullError:  # no guess at the final size holds for every set
                self.environment.set_mapsize(2 * self.environment.info()["map_size"])
        for entry in entries:
            shape = ",".join(map(str, entry.shape))
            self.index.write(f"{entry.name}.png ({shape}) {PNG_COMPRESSION}\n")

    def close(self) -> None:
        self.environment.sync(True)
        self.environment.close()
        self.index.close()
