"""A block's feature maps, branch by branch and merged."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmlt_arch.analysis.figures import new_figure, show
from lmlt_arch.analysis.models import Model
from lmlt_arch.common.errors import UserError
from lmlt_arch.families import FAMILIES, family_of
from lmlt_arch.families.family import Family
from lmlt_arch.images.pictures import Pixels


def _taps(model: Model, family: Family[Any], block: int) -> dict[str, nn.Module]:
    """The modules whose outputs are drawn, by caption."""
    blocks = family.blocks(model.network)
    if not 0 <= block < len(blocks):
        raise UserError(f"{model.label} has blocks 0 to {len(blocks) - 1}, so no block {block}.")
    return family.feature_taps(blocks[block])


@torch.no_grad()
def feature_maps(model: Model, batch: Tensor, block: int) -> dict[str, Pixels]:
    """Means over the channels, each at its own resolution and without the padding."""
    family = family_of(model.network)
    if family is None:
        names = " and ".join(known.name for known in FAMILIES)
        raise UserError(f"{model.label}: features are drawn for {names} only.")
    h, w = batch.shape[-2:]
    padded = [side + -side % family.cell for side in (h, w)]
    maps = {}
    with ExitStack() as hooks:
        for caption, module in _taps(model, family, block).items():

            def keep(
                _module: nn.Module, _inputs: Any, output: Tensor, caption: str = caption
            ) -> None:
                rows, columns = output.shape[-2:]
                shown = output[0, :, : -(-rows * h // padded[0]), : -(-columns * w // padded[1])]
                maps[caption] = shown.mean(0).cpu().numpy()

            hooks.enter_context(module.register_forward_hook(keep))
        model.network(batch.to(next(model.network.parameters())))
    return maps


def draw(image: Pixels, models: list[Model], maps: list[dict[str, Pixels]]) -> Any:
    h, w = image.shape[:2]
    columns = max(map(len, maps)) + 1
    figure = new_figure(1.7 * columns + 0.3, (1.7 * min(h / w, 2) + 0.3) * len(models))
    grid = figure.add_gridspec(len(models), columns)
    for row, (model, features) in enumerate(zip(models, maps, strict=True)):
        first = figure.add_subplot(grid[row, 0])
        show(first, image, "Input")
        first.set_ylabel(model.label, fontsize=8)
        for column, (caption, values) in enumerate(features.items(), 1):
            low, high = np.percentile(values, (1, 99))  # a few outliers would wash out the rest
            axes = figure.add_subplot(grid[row, column])
            show(
                axes,
                values,
                caption,
                vmin=low,
                vmax=high,
                extent=(0, w, h, 0),
                interpolation="nearest",
            )
    return figure
