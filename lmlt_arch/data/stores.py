"""The two forms of a prepared set: a folder of PNG files, and BasicSR's LMDB layout."""

from dataclasses import dataclass
from pathlib import Path

import lmdb

PNG_COMPRESSION = 1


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
