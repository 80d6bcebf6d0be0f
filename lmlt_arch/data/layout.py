"""The forms of a prepared set, and where its parts lie in its folder."""

from enum import Enum, auto

GT_FOLDER = "HR"
LQ_FOLDER = "LR_bicubic"
SCALES = range(1, 9)
BENCHMARK_IMAGES = {"Set5": 5, "Set14": 14, "B100": 100, "Urban100": 100, "Manga109": 109}
BENCHMARKS = tuple(BENCHMARK_IMAGES)


class Form(Enum):
    FOLDERS = auto()  # of PNG files
    RAW = auto()  # LMDBs of whole photos, uncompressed
    TILES = auto()  # LMDBs of overlapping sub-images, as PNG

    @property
    def is_lmdb(self) -> bool:
        return self is not Form.FOLDERS


def gt_subfolder(as_lmdb: bool) -> str:
    return f"{GT_FOLDER}.lmdb" if as_lmdb else GT_FOLDER


def lq_subfolder(scale: int, as_lmdb: bool) -> str:
    return f"{LQ_FOLDER}_X{scale}.lmdb" if as_lmdb else f"{LQ_FOLDER}/X{scale}"


class FineTuningSet(Enum):
    """The LMDBs that `finetune` writes."""

    TRAIN = "train.lmdb"
    REPLAY = "replay.lmdb"
    HELD_OUT = "held_out.lmdb"
    ELSEWHERE = "elsewhere.lmdb"
