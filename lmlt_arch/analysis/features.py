"""A block's feature maps, branch by branch and merged."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmlt_arch.analysis.figures import Model, new_figure, show
from lmlt_arch.archs.escanet_arch import SEM, ESCANet
from lmlt_arch.archs.lmlt_arch import CELL, LMLT
from lmlt_arch.common.errors import UserError
from lmlt_arch.images.pictures import Pixels


def _taps(model: Model, block: int) -> dict[str, nn.Module]:
    """The modules whose outputs are drawn, by caption."""
    network: Any = model.network
    if not isinstance(network, LMLT | ESCANet):
        raise UserError(f"{model.label}: features are drawn for LMLT and ESCANet only.")
    blocks: Any = network.feats if isinstance(network, LMLT) else network.unimix
    if not 0 <= block < len(blocks):
        raise UserError(f"{model.label} has blocks 0 to {len(blocks) - 1}, so no block {block}.")
    if isinstance(network, LMLT):
        lhsb = blocks[block].lhsb
        levels = {f"Level {i}": level for i, level in reversed(list(enumerate(lhsb.mfr)))}
        return levels | {"Aggregated": lhsb.aggr, "LHSB output": lhsb}
    sem = next((module for module in blocks[block].modules() if isinstance(module, SEM)), None)
    taps = (
        {"Coarse branch": sem.pointwise, "Aggregated": sem.last_pointwise, "SEM output": sem}
        if sem
        else {}
    )
    return taps | ({"CEM output": blocks[block].ce_block} if network.variant.cem else {})


@torch.no_grad()
def feature_maps(model: Model, batch: Tensor, block: int) -> dict[str, Pixels]:
    """Means over the channels, each at its own resolution and without the padding."""
    h, w = batch.shape[-2:]
    padded = [side + -side % CELL if isinstance(model.network, LMLT) else side for side in (h, w)]
    maps = {}
    with ExitStack() as hooks:
        for caption, module in _taps(model, block).items():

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
