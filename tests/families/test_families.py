"""A third family takes an arch file, a record and its recipes, as docs/development.md says."""

from pathlib import Path

import pytest
from helpers import copy_of_the_package, pairs, pixels_of, python, replace_in

ARCH = """
from torch import nn


class Shuffler(nn.Module):
    def __init__(self, dim: int = 8, upscaling_factor: int = 2) -> None:
        super().__init__()
        self.scale = upscaling_factor
        self.enter = nn.Conv2d(3, dim, 3, padding=1)
        self.leave = nn.Conv2d(dim, 3 * self.scale**2, 1)

    def forward(self, x):
        return nn.functional.pixel_shuffle(self.leave(self.enter(x).relu()), self.scale)
"""
RECORD = """
import math

from lmlt_arch.archs.shuffler_arch import Shuffler
from lmlt_arch.families.family import Family

FAMILY = Family(
    network=Shuffler,
    recognises=lambda state: "enter.weight" in state,
    read_sizes=lambda state: {
        "dim": len(state["enter.weight"]),
        "upscaling_factor": math.isqrt(len(state["leave.weight"]) // 3),
    },
)
"""
USE = """
import sys, lmlt_arch, spandrel
from lmlt_arch.cli import main
for words in sys.argv[1:]:
    assert main(words.split()) == 0, words
lmlt_arch.register_spandrel()
print("spandrel:", spandrel.ModelLoader().load_from_file("mine.safetensors").architecture.id)
"""


@pytest.mark.slow
def test_a_third_family_works_in_every_kind_of_command(data):
    package, environment = copy_of_the_package("checkout")
    (package / "archs/shuffler_arch.py").write_text(ARCH)
    (package / "families/shuffler.py").write_text(RECORD)
    table = package / "recipes/table.py"
    replace_in(table, '    "LMLT_Tiny": {', '    "Shuffler_Base": {"dim": 6},\n    "LMLT_Tiny": {')
    replace_in(table, "FINAL_LR = {", 'FINAL_LR = {"Shuffler": "1e-6", ')
    replace_in(table, "FFT_WEIGHT = {", 'FFT_WEIGHT = {"Shuffler": 0.1, ')
    Path("fork/hat/archs").mkdir(parents=True)
    Path("fork/hat/archs/__init__.py").touch()

    def roots(section):
        return " ".join(
            f"datasets:{section}:{k}={v}" for k, v in pairs(data).items() if "root" in k
        )

    short = "datasets:train:gt_size=32 datasets:train:batch_size_per_gpu=2 train:total_iter=2"
    weights = "--weights experiments/Shuffler_Base_x2/models/net_g_latest.pth"
    commands = [
        "init .",
        f"train -opt options/train_Shuffler_Base_x2.yml --force_yml {short} {roots('train')} "
        "datasets:val=~ datasets:train:num_worker_per_gpu=0",
        f"test -opt options/test_Shuffler_Base_x2.yml --force_yml {roots('test_1')}",
        f"upscale {data}/photos/0.png -o large.png {weights}",
        f"export -o mine.safetensors {weights}",
        f"profile --size 9x9 {weights}",
        "bench --model Shuffler_Base_x3 --size 9x9 --against --no-memory --rounds 1",
        "install fork",
    ]
    log = python(USE, *commands, env=environment)
    assert "Upscaling by 2 with the PyTorch path" in log and "spandrel: Shuffler" in log
    assert pixels_of("large.png").shape == (96, 120, 3)
    assert (
        '"recipe": "Shuffler_Base_x2"' in Path("results/Shuffler_Base_x2/scores.json").read_text()
    )
    assert Path("fork/hat/archs/shuffler_arch.py").read_text() == ARCH
