"""The forms of a prepared set, and where its parts lie in its folder."""

from enum import Enum, auto

TRUTH, INPUTS = "HR", "LR_bicubic"
SCALES = range(1, 9)


class Form(Enum):
    FOLDERS = auto()  # of PNG files
    RAW = auto()  # LMDBs of whole photos, uncompressed
    TILES = auto()  # LMDBs of overlapping sub-images, as PNG

    @property
    def is_lmdb(self) -> bool:
        return self is not Form.FOLDERS


def truth_place(as_lmdb: bool) -> str:
    return f"{TRUTH}.lmdb" if as_lmdb else TRUTH


def inputs_place(scale: int, as_lmdb: bool) -> str:
    return f"{INPUTS}_X{scale}.lmdb" if as_lmdb else f"{INPUTS}/X{scale}"
