"""Reads either form of a data set: a folder of images, or BasicSR's LMDB.

Both readers tell an image's size without decoding it.
"""

import os
import re
import struct
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import lmdb

from lmlt_arch.common.errors import UserError, first_few, first_line
from lmlt_arch.data import raw
from lmlt_arch.data.layout import LQ_FOLDER
from lmlt_arch.images.finding import find_images, not_images
from lmlt_arch.images.formats import PNG_SIGNATURE, is_image
from lmlt_arch.images.raster import Pixels, Raster
from lmlt_arch.images.reading import read_header, read_image

INDEX_LINE = re.compile(r"(.+?)(?: \((\d+), ?(\d+)(?:, ?(\d+))?\).*)?")
# LMDB lets a process open a database once.
_environments: dict[tuple[int, int], lmdb.Environment] = {}
# Looking a value up touches every page of it, so that is done once. The map is never closed.
_mapped: dict[tuple[tuple[int, int], str], Pixels] = {}


class Header(NamedTuple):
    height: int
    width: int
    alpha: bool = False
    has_further_images: bool = False


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from None


def read_index(path: Path) -> dict[str, Header | None]:
    """Returns the file names in an LMDB's meta_info.txt, with their sizes where it gives them."""
    matches = filter(None, (INDEX_LINE.fullmatch(line.strip()) for line in read_lines(path)))
    return {m[1]: Header(int(m[2]), int(m[3]), m[4] == "4") if m[2] else None for m in matches}


def is_lmdb(root: Path) -> bool:
    return (root / "data.mdb").exists()


def lmdb_headers(root: Path) -> dict[str, Header | None]:
    """Returns the sizes by key, without opening the database, which a process can do only once."""
    return {_key_of(name): size for name, size in read_index(root / "meta_info.txt").items()}


def _key_of(name: str) -> str:
    return name.rpartition(".")[0] or name


class FolderReader:
    is_raw = False

    def __init__(self, root: Path) -> None:
        self.root = root

    def keys(self) -> list[str]:
        """Returns the folder's images or, if it has none, those of its subfolders."""
        return sorted(filter(is_image, os.listdir(self.root))) or self._nested[0]

    @cached_property
    def _nested(self) -> tuple[list[str], list[str]]:
        """The images at any depth, and notes on what the search has skipped."""
        notes: list[str] = []
        files = [file.relative_to(self.root) for file in find_images(self.root, notes)]
        return sorted(file.as_posix() for file in files if LQ_FOLDER not in file.parts), notes

    def skipped_notes(self) -> list[str]:
        """Returns notes on files that are not images, and on subfolders that are left out."""
        with os.scandir(self.root) as found:
            entries = [entry for entry in found if not entry.name.startswith(".")]
        files = sorted(entry.name for entry in entries if entry.is_file())
        folders = sorted(entry.name for entry in entries if entry.is_dir())
        if not any(map(is_image, files)):
            return list(self._nested[1])
        notes = not_images([self.locate(name) for name in files if not is_image(name)])
        if folders:
            skipped = first_few(folders)
            notes.append(
                f"{self.root} has images itself, so its subfolders are skipped: {skipped}."
            )
        return notes

    def name(self, key: str) -> str:
        """Returns the path below the root, without its extension."""
        return os.path.splitext(key)[0]

    def stem(self, key: str) -> str:
        return os.path.splitext(os.path.basename(key))[0]

    def locate(self, key: str) -> str:
        return os.path.join(self.root, key)

    def read(self, key: str) -> Raster:
        return read_image(self.root / key)

    def opaque(self, key: str) -> Pixels:
        return self.read(key).opaque()

    def content(self, key: str) -> memoryview:
        return memoryview((self.root / key).read_bytes())

    def excerpt(self, key: str) -> bytes:
        """Returns the file's length and its middle. One of them shows nearly any edit."""
        with open(self.locate(key), "rb", buffering=0) as file:
            length = file.seek(0, os.SEEK_END)
            file.seek(length // 2)
            return b"%d " % length + file.read(1024)

    def header(self, key: str) -> Header:
        path = self.locate(key)
        # PNG by hand: it is ten times as fast as Pillow, and its last chunk shows a cut-off file.
        with open(path, "rb", buffering=0) as file:
            start = file.read(4096)
            plain = b"acTL" not in start and b"tRNS" not in start  # no animation, no colour key
            if len(start) >= 26 and start.startswith(PNG_SIGNATURE) and plain:
                file.seek(-8, os.SEEK_END)
                if file.read(4) != b"IEND":
                    self.read(key)
                width, height, _, colour_type = struct.unpack(">IIBB", start[16:26])
                return Header(height, width, colour_type in (4, 6))
        header = read_header(Path(path))
        return Header(header.height, header.width, header.alpha, header.has_further_images)


class LmdbReader:
    def __init__(self, root: Path) -> None:
        self.root = root
        index = read_index(root / "meta_info.txt")
        self.names = {_key_of(name): name for name in index}
        self.headers = {key: index[name] for key, name in self.names.items()}
        self.is_raw = bool(index) and all(n.endswith(tuple(raw.SUFFIXES.values())) for n in index)
        status = (root / "data.mdb").stat()
        self.identity = (status.st_dev, status.st_ino)
        environment = self._environment()
        if status.st_size < environment.info()["last_pgno"] * environment.stat()["psize"]:
            raise UserError(f"{root / 'data.mdb'} is cut short. Copy or prepare it again.")
        if environment.stat()["entries"] < len(index):
            raise UserError(f"{root} holds fewer images than its meta_info.txt lists.")
        if self.is_raw:  # other tools may keep a file's name, whatever they encode it as
            self.is_raw = raw.holds(self.content(next(iter(self.headers))))

    def _environment(self) -> lmdb.Environment:
        if self.identity not in _environments:
            try:
                # A raw patch lies on a page for each row: one read apiece would be slow.
                _environments[self.identity] = lmdb.open(
                    str(self.root), readonly=True, lock=False, readahead=self.is_raw
                )
            except lmdb.Error as error:
                raise UserError(f"Cannot open {self.root}: {first_line(error)}") from None
        return _environments[self.identity]

    def keys(self) -> list[str]:
        return sorted(self.headers)

    def skipped_notes(self) -> list[str]:
        return []

    def stem(self, key: str) -> str:
        return key

    name = stem

    def locate(self, key: str) -> str:
        return os.path.join(self.root, self.names[key] if self.is_raw else f"{key}.png")

    def content(self, key: str) -> memoryview:
        """Returns an entry's bytes. They outlive the transaction, as nothing writes to the map."""
        with self._environment().begin(buffers=True) as transaction:
            content = transaction.get(key.encode())
        if content is None:
            raise UserError(
                f"{self.root / 'meta_info.txt'} lists {key}, which the LMDB does not hold."
            )
        return memoryview(content)

    def excerpt(self, key: str) -> bytes:
        """Returns nothing, since looking up every entry would read the whole database."""
        return b""

    def read(self, key: str) -> Raster:
        if not self.is_raw:
            return read_image(bytes(self.content(key)), self.locate(key))
        pixels = self.opaque(key)
        return Raster(pixels.astype(pixels.dtype.newbyteorder("=")))

    def opaque(self, key: str) -> Pixels:
        """Returns the pixels without alpha. Uncompressed ones are a big-endian view."""
        if not self.is_raw:
            return self.read(key).opaque()
        if (self.identity, key) not in _mapped:
            content = self.content(key)
            listed = self.headers[key]
            try:
                pixels = raw.view(content)
                if listed and pixels.shape[:2] != listed[:2]:
                    raise ValueError("meta_info.txt gives it another size")
            except ValueError as error:
                raise UserError(f"Cannot read {self.locate(key)}: {error}.") from None
            _mapped[self.identity, key] = pixels
        return _mapped[self.identity, key]

    def header(self, key: str) -> Header:
        return self.headers[key] or Header(*self.read(key).pixels.shape[:2])


Reader = FolderReader | LmdbReader


def open_reader(root: Path) -> Reader:
    return LmdbReader(root) if is_lmdb(root) else FolderReader(root)
