"""The published data sets: where they are, and how they are downloaded and unpacked."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lmlt_arch.common.download import Source, download_once
from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import staging, write_atomically

DATASETS = Path("datasets")


@dataclass(frozen=True)
class Archive(Source):
    folder: str  # the one to take out of it
    target: str  # where that folder goes, under datasets/


_DIV2K = {
    "train_HR": "9d0b9c463f6e35b6c62cc6a930ee2224f670b34c1df841a57670f9acf0f6c335",
    "train_LR_bicubic_X2": "a53a424317575838dadce4bcd97cf7b744d6855f43740ed5f0245af3cf4bd850",
    "train_LR_bicubic_X3": "ad5c8e5507e2765823d3c2c5bd0934842efcd487c5370604c224090898b3163a",
    "train_LR_bicubic_X4": "f006b837f4eb52b82909aa01478e6d6d199eefce932179491d0c9dbb706dde3a",
    "valid_HR": "20dd31fd84d777bc1cf5d6b7654a3f569c0aec74458ae094122ad1d0489900fc",
    "valid_LR_bicubic_X2": "60eed9875c697df51204aa579e2a699e1d5215095788a097ff54dd17e2664d57",
    "valid_LR_bicubic_X3": "04b9a2ed3b4a0715d3924d3ae8514830c3328fac8d30512ce716d6f419e052a3",
    "valid_LR_bicubic_X4": "a50a5d1c4b88de4e8d300d8fb2b904c52fe93b2b298a4899697760d7cbb6d553",
}


def _div2k(part: str) -> Archive:
    folder = f"DIV2K_{part}".replace("_X", "/X")
    url = f"https://data.vision.ee.ethz.ch/cvl/DIV2K/DIV2K_{part}.zip"
    return Archive(url, f"sha256:{_DIV2K[part]}", folder, f"DIV2K/{folder}")


DATA = {
    "benchmark": Archive(
        "https://cv.snu.ac.kr/research/EDSR/benchmark.tar",
        "md5:4ace41d33c2384b97e6b320cd0afd6ba",
        "benchmark",
        "benchmark",
    ),
    "Flickr2K": Archive(
        "https://cv.snu.ac.kr/research/EDSR/Flickr2K.tar",
        "md5:5d3f39443d5e9489bff8963f8f26cb03",
        "Flickr2K/Flickr2K_HR",
        "Flickr2K/Flickr2K_HR",
    ),
    "DIV2K": _div2k("train_HR"),
    **{f"DIV2K_{part}": _div2k(part) for part in _DIV2K if part != "train_HR"},
}


def download_dataset(archive: Archive) -> Path:
    """Returns the folder of the data set. Files that are already in it stay as they are."""
    from pooch import Untar, Unzip  # too slow to import for `--help`

    target = DATASETS / archive.target

    def unpack(file: Path, scratch: Path) -> Path:
        extractor = Unzip if file.suffix == ".zip" else Untar
        extractor([archive.folder], str(scratch.absolute()))(str(file), "download", None)
        if not _files_in(scratch / archive.folder):
            raise UserError(f"{file} has no {archive.folder}. Unpack it into {target} by hand.")
        return scratch / archive.folder

    _download_into(target, archive, unpack)
    return target


def download_from_second_source(name: str) -> Path:
    """Returns the folder of Set5 or Set14, which becomes what the archive would have made it."""
    from lmlt_arch.data.second_source import SECOND_SOURCES, unpack_with_inputs

    def unpack(file: Path, scratch: Path) -> Path:
        unpack_with_inputs(file, scratch / name)
        return scratch / name

    target = DATASETS / DATA["benchmark"].target / name
    _download_into(target, SECOND_SOURCES[name], unpack)
    return target


def _download_into(target: Path, source: Source, unpack: Callable[[Path, Path], Path]) -> None:
    """`unpack` gets the download and a scratch folder, and returns the folder that it has made."""
    receipt = target / f".{source.checksum.replace(':', '-')}"  # it lists what was unpacked

    def is_stored() -> bool:
        if not receipt.exists():
            return False
        names = receipt.read_text(encoding="utf-8").splitlines()
        if names:
            return all((target / name).exists() for name in names)
        return any(target.rglob("*.png"))  # a receipt of version 1 is empty

    def store(file: Path) -> None:
        with staging(DATASETS) as scratch:
            new = unpack(file, scratch)
            names = _files_in(new)
            _merge(new, target)
            write_atomically(receipt, "\n".join(names).encode())

    download_once(source, DATASETS, is_stored, store, copies=2)


def _files_in(folder: Path) -> list[str]:
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    return [file.relative_to(folder).as_posix() for file in files]


def _merge(new: Path, target: Path) -> None:
    """Moves in what `target` lacks."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(new, target)
    elif new.is_dir():
        for child in new.iterdir():
            _merge(child, target / child.name)
