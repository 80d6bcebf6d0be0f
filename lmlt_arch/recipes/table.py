"""The one table behind every shipped option file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmlt_arch.weights.names import DRAWING, PHOTO, SHARP, WEIGHTS, WEIGHTS_FOLDER

SCORES_FILE = "scores.json"  # what a test of any of them leaves in its folder
SCALES = (2, 3, 4)
BATCH = 64
PREPARE_DIV2K = (
    "basicsr prepare datasets/DIV2K/DIV2K_train_HR --out datasets/DIV2K --scale 2 3 4 --lmdb"
)

SIZES: dict[str, dict[str, Any]] = {
    "LMLT_Tiny": {"dim": 36, "n_blocks": 8, "ffn_scale": 2.0},
    "LMLT_Small": {"dim": 36, "n_blocks": 12, "ffn_scale": 2.0},
    "LMLT_Base": {"dim": 60, "n_blocks": 8, "ffn_scale": 2.0},
    "LMLT_Large": {"dim": 84, "n_blocks": 8, "ffn_scale": 2.0},
    "ESCANet_Base": {
        "dim": 64,
        "n_blocks": 12,
        "expand_rate": 2.0,
        "layer_norm": True,
        "layout": "split",
    },
}
FINAL_LR = {"LMLT": "1e-5", "ESCANet": "1e-6"}
FFT_WEIGHT = {"LMLT": 0.05, "ESCANet": 0.1}

_NO_POOLING = {"pooling": False, "connection": False}
_NO_ACTIVATION = {"gelu": False, "modulation": False}
# Size, label, the paper's table, the scales that it has, and what changes.
ABLATIONS: list[tuple[str, str, int | None, tuple[int, ...], dict[str, Any]]] = [
    ("LMLT_Tiny", "no_connection", 9, SCALES, {"connection": False}),
    ("LMLT_Large", "no_connection", 9, SCALES, {"connection": False}),
    ("LMLT_Tiny", "no_pooling", 11, SCALES, _NO_POOLING),
    ("LMLT_Tiny", "no_pooling_no_merge", 11, SCALES, _NO_POOLING | {"aggregation": False}),
    ("LMLT_Tiny", "mhsa", 12, SCALES, {"levels": 1, "heads": 4, "aggregation": False}),
    *(("LMLT_Tiny", f"blocks{n}", 14, (2,), {"n_blocks": n}) for n in (4, 6, 10)),
    *(("LMLT_Tiny", f"dim{n}", 15, (2,), {"dim": n}) for n in (24, 48, 72)),
    *(("LMLT_Tiny", f"levels{n}", 16, SCALES, {"levels": n}) for n in (1, 2, 3)),
    ("LMLT_Tiny", "no_aggregation", 17, (2,), {"aggregation": False}),
    ("LMLT_Tiny", "no_activation", 17, (2,), _NO_ACTIVATION),
    (
        "LMLT_Tiny",
        "no_aggregation_no_activation",
        17,
        (2,),
        _NO_ACTIVATION | {"aggregation": False},
    ),
    ("LMLT_Tiny", "no_pe", 17, (2,), {"position": None}),
    ("LMLT_Tiny", "rpe", 17, (2,), {"position": "rpe"}),
    ("LMLT_Tiny", "no_gelu", 18, SCALES, {"gelu": False}),
    ("LMLT_Base", "no_gelu", 18, SCALES, {"gelu": False}),
    ("ESCANet_Base", "no_sem", 3, (4,), {"sem": False}),
    ("ESCANet_Base", "no_cem", 3, (4,), {"cem": False}),
    ("ESCANet_Base", "no_esab", 3, (4,), {"esab": False}),
    ("ESCANet_Base", "no_norm", 3, (4,), {"layer_norm": False}),
    ("ESCANet_Base", "shared_projection", 3, (4,), {"share_projection": True}),
    ("ESCANet_Base", "esab_after_norm", None, (4,), {"esab_after_norm": True}),
]


@dataclass(frozen=True)
class Recipe:
    name: str
    scale: int
    settings: dict[str, Any]
    ablation: str = ""  # where it comes from

    @property
    def kind(self) -> str:
        return self.name.partition("_")[0]

    @property
    def network_g(self) -> dict[str, Any]:
        return {"type": self.kind, **self.settings, "upscaling_factor": self.scale}

    @property
    def weights(self) -> Path:
        if self.name in WEIGHTS:
            return WEIGHTS_FOLDER / f"{self.name}.pth"
        return Path("experiments", self.name, "models", "net_g_latest.pth")


PUBLISHED = {
    f"{size}_x{s}": Recipe(f"{size}_x{s}", s, settings)
    for size, settings in SIZES.items()
    for s in SCALES
}
RECIPES = PUBLISHED | {
    f"{size}_{label}_x{s}": Recipe(
        f"{size}_{label}_x{s}",
        s,
        SIZES[size] | changes,
        f"An ablation from Table {table} of the paper."
        if table
        else "Our own ablation: not in the paper.",
    )
    for size, label, table, scales, changes in ABLATIONS
    for s in scales
}
OWN_RECIPES = {
    name: Recipe(name, scale, SIZES["LMLT_Tiny"])
    for names in (PHOTO, SHARP, DRAWING)
    for scale, name in names.items()
}
