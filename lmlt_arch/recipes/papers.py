"""Identifies which recipe a network is, and gives the scores that its paper prints."""

import csv
from importlib import resources

import torch
from torch import nn

from lmlt_arch.engine.fast_path import FastPath
from lmlt_arch.engine.structure import Unmodified, examine
from lmlt_arch.recipes.table import RECIPES


def identify(network: nn.Module) -> str | None:
    """Returns the name of the recipe that builds this network, whatever the run was called."""
    found = examine(network)
    if not isinstance(found, Unmodified):
        return None
    options = found.options | {"type": found.family.name}
    for name, recipe in RECIPES.items():
        wanted = {"in_chans": 3} | found.family.variant._field_defaults | recipe.network_g
        if all(wanted.get(key) == value for key, value in options.items()):
            return name if _code_is_published(found) else None
    return None


def _code_is_published(found: Unmodified) -> bool:
    """Whether the CPU's back ends, which restate the arch file, still agree with it."""
    sizes = {k: v for k, v in found.options.items() if k not in found.family.variant._fields}
    with torch.random.fork_rng(devices=[]):
        path = FastPath(found.family.network(**sizes).eval(), "float32")
    path.describe()
    return not any(path.faults.values())


def paper_scores(recipe: str | None) -> dict[str, dict[str, float]]:
    """Returns the paper's PSNR and SSIM by benchmark, or nothing if the paper has none."""
    table = resources.files("lmlt_arch.recipes").joinpath("papers.csv").read_text(encoding="ascii")
    for row in csv.DictReader(table.splitlines()):
        if row.pop("recipe") == recipe:
            pairs = {name: [float(x) for x in cell.split("/")] for name, cell in row.items()}
            return {name: {"psnr": psnr, "ssim": ssim} for name, (psnr, ssim) in pairs.items()}
    return {}
