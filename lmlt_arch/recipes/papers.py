"""Which recipe a network is, and what its paper prints for it."""

import csv
from importlib import resources

from torch import nn

from lmlt_arch.engine.stock import Stock, examine
from lmlt_arch.recipes.table import RECIPES


def identify(network: nn.Module) -> str | None:
    """The name of the recipe that builds this network, whatever the run was called."""
    stock = examine(network)
    if not isinstance(stock, Stock):
        return None
    found = stock.options | {"type": stock.family.name}
    for name, recipe in RECIPES.items():
        wanted = {"in_chans": 3} | stock.family.variant._field_defaults | recipe.network_g
        if all(wanted.get(key) == value for key, value in found.items()):
            return name
    return None


def paper_scores(recipe: str | None) -> dict[str, dict[str, float]]:
    """PSNR and SSIM by benchmark, as the paper prints them. Empty where it has none."""
    table = resources.files("lmlt_arch.recipes").joinpath("papers.csv").read_text(encoding="ascii")
    for row in csv.DictReader(table.splitlines()):
        if row.pop("recipe") == recipe:
            pairs = {name: [float(x) for x in cell.split("/")] for name, cell in row.items()}
            return {name: {"psnr": psnr, "ssim": ssim} for name, (psnr, ssim) in pairs.items()}
    return {}
