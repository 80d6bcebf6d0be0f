"""Writes images into either form of a data set: a folder, or BasicSR's LMDB."""

from dataclasses import dataclass
from pathlib import Path

import lmdb

from lmlt_arch.data import raw
from lmlt_arch.images.raster import Pixels, Raster
from lmlt_arch.images.writing import encode_png

PNG_COMPRESSION = 1


@dataclass(frozen=True)
class Entry:
    name: str
    content: bytes
    shape: tuple[int, ...]
    suffix: str = ".png"
    compression: int = PNG_COMPRESSION

    @classmethod
    def png(cls, name: str, pixels: Pixels) -> "Entry":
        return cls(name, encode_png(Raster(pixels), PNG_COMPRESSION), pixels.shape)

    @classmethod
    def raw(cls, name: str, pixels: Pixels) -> "Entry":
        return cls(name, raw.encode(pixels), pixels.shape, raw.SUFFIXES[pixels.shape[2]], 0)


class FolderWriter:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True)

    def add(self, entries: list[Entry]) -> None:
        for entry in entries:
            (self.path / (entry.name + entry.suffix)).write_bytes(entry.content)

    def close(self) -> None:
        pass


class LmdbWriter:
    def __init__(self, path: Path) -> None:
        self.environment = lmdb.open(str(path), map_size=1 << 24, sync=False)
        self.index = (path / "meta_info.txt").open("w", encoding="ascii", newline="\n")

    def add(self, entries: list[Entry]) -> None:
        while True:
            try:
                with self.environment.begin(write=True) as transaction:
                    for entry in entries:
                        transaction.put(entry.name.encode(), entry.content)
                break
            except lmdb.MapFullError:  # no guess at the final size holds for every set
                self.environment.set_mapsize(2 * self.environment.info()["map_size"])
        for entry in entries:
            shape = ",".join(map(str, entry.shape))
            self.index.write(f"{entry.name}{entry.suffix} ({shape}) {entry.compression}\n")

    def close(self) -> None:
        self.environment.sync(True)
        self.environment.close()
        self.index.close()
