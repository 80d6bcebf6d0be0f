"""Where the published weights and data sets are, and their checksums."""

from dataclasses import dataclass
from pathlib import Path

WEIGHTS_FOLDER = Path("experiments", "pretrained_models")


@dataclass(frozen=True)
class Source:
    url: str
    checksum: str  # "algorithm:digest". "git" is SHA-1 over a blob's header and content.
    folder: str = ""  # in an archive: the one to take
    target: str = ""  # where that folder goes, under datasets/


_REPOSITORIES = {
    "LMLT": "jwgdmkj/LMLT/8602015ffb97300afd72c6ec3de9c89691e69a88/experiments/pretrained_model",
    "ESCANet": "seanko29/ESPANet/f814bbe4fcd4591ba556e7e0b634c6935737986a/options/train",
}
_CHECKPOINTS = {
    "LMLT_Base_x2": ("LMLT_base_x2_new.pth", "2ae1d52619442451989935c224f27e78eae35b87"),
    "LMLT_Base_x3": ("LMLT_base_x3_new.pth", "34c5bec5d17616fdd9c6ef38558715cfbc9ef595"),
    "LMLT_Base_x4": ("LMLT_base_x4_new.pth", "761284bf29795405627ab6c23ef963e332ac8341"),
    "LMLT_Large_x2": ("LMLT_large_x2_new.pth", "b497d6b44ab49ba3fc4cb1dd55c1c192381c038d"),
    "LMLT_Large_x3": ("LMLT_large_x3_new.pth", "bb5474c2140db3a27e9085970915a44a0c76b1bb"),
    "LMLT_Large_x4": ("LMLT_large_x4_new.pth", "74a2e975a4058ed6e410834a0cdc7b30dcdcad3e"),
    "LMLT_Tiny_x2": ("LMLT_tiny_x2.pth", "ebbc95761142f0aa9049032155b0782564f3d433"),
    "LMLT_Tiny_x3": ("LMLT_tiny_x3_new.pth", "bfa8c58c2f95756948f1c0674f70db74a84e391d"),
    "LMLT_Tiny_x4": ("LMLT_tiny_x4_new.pth", "6b346e497b3ef7875c5e67fe100fac21e4b921be"),
    "ESCANet_Base_x3": ("ESPANet_x3.pth", "878d9405172f85267772ffab746e67dccda485a2"),
}
WEIGHTS = {
    name: Source(
        f"https://raw.githubusercontent.com/{_REPOSITORIES[name.partition('_')[0]]}/{file}",
        f"git:{blob}",
    )
    for name, (file, blob) in _CHECKPOINTS.items()
}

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


def _div2k(part: str) -> Source:
    folder = f"DIV2K_{part}".replace("_X", "/X")
    url = f"https://data.vision.ee.ethz.ch/cvl/DIV2K/DIV2K_{part}.zip"
    return Source(url, f"sha256:{_DIV2K[part]}", folder, f"DIV2K/{folder}")


DATA = {
    "benchmark": Source(
        "https://cv.snu.ac.kr/research/EDSR/benchmark.tar",
        "md5:4ace41d33c2384b97e6b320cd0afd6ba",
        "benchmark",
        "benchmark",
    ),
    "Flickr2K": Source(
        "https://cv.snu.ac.kr/research/EDSR/Flickr2K.tar",
        "md5:5d3f39443d5e9489bff8963f8f26cb03",
        "Flickr2K/Flickr2K_HR",
        "Flickr2K/Flickr2K_HR",
    ),
    "DIV2K": _div2k("train_HR"),
    **{f"DIV2K_{part}": _div2k(part) for part in _DIV2K if part != "train_HR"},
}
