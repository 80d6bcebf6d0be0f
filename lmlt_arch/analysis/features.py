"""Records and draws the feature maps of one block."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmlt_arch.analysis.figures import new_figure, show
from lmlt_arch.analysis.models import is_own_module
from lmlt_arch.common.errors import UserError
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.families import family_of
from lmlt_arch.images.raster import Pixels
from lmlt_arch.upscaling.pixels import image_channels
from lmlt_arch.weights.cost import count_parameters
from lmlt_arch.weights.loading import Loaded


def _blocks(network: nn.Module) -> Sequence[nn.Module]:
    """Returns the blocks. In another network, they are the largest list of modules of one class."""
    family = family_of(network)
    if family:
        with suppress(AttributeError, TypeError):
            return family.blocks(network)
    lists = [list(m) for m in network.modules() if isinstance(m, nn.Sequential | nn.ModuleList)]
    alike = [modules for modules in lists if len(set(map(type, modules))) == 1]
    return max(
        alike, key=lambda modules: count_parameters(nn.ModuleList(modules)), default=[network]
    )


def _taps(model: Loaded, index: int) -> dict[str, nn.Module]:
    """Returns the modules whose outputs are drawn, by their caption."""
    blocks = _blocks(model.network)
    if not 0 <= index < len(blocks):
        raise UserError(f"{model.label} has blocks 0 to {len(blocks) - 1}, so no block {index}.")
    block = blocks[index]
    family = family_of(model.network)
    parts = dict(block.named_children())
    if family:
        with suppress(AttributeError, TypeError):  # a subclass may have other parts
            theirs = {name: part for name, part in parts.items() if is_own_module(part)}
            return family.feature_taps(block) | theirs
    return parts | {"Block output": block}


@torch.no_grad()
def feature_maps(model: Loaded, batch: Tensor, block: int) -> dict[str, Pixels]:
    """Returns each output's mean over its channels, at its own resolution, without the padding."""
    family = family_of(model.network)
    h, w = batch.shape[-2:]
    cell = max(family.cell if family else 1, geometry_of(model.network).multiple)
    padded = [side + -side % cell for side in (h, w)]
    maps = {}

    def keep(caption: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        shape = list(getattr(output, "shape", ()))
        if len(shape) == 3 and shape[1] == padded[0] * padded[1]:  # a transformer's tokens
            output = output.transpose(1, 2).unflatten(2, padded)
        elif len(shape) != 4 or shape[0] != 1:
            return
        rows, columns = output.shape[-2:]
        shown = output[0, :, : -(-rows * h // padded[0]), : -(-columns * w // padded[1])]
        maps[caption] = shown.mean(0).cpu().numpy()

    with ExitStack() as hooks:
        for caption, module in _taps(model, block).items():
            hooks.enter_context(module.register_forward_hook(partial(keep, caption)))
        batch = batch.mean(1, keepdim=True) if image_channels(model.network) == 1 else batch
        model.network(batch.to(next(model.network.parameters())))
    if not maps:
        raise UserError(f"{model.label}: nothing in block {block} gives a map of the image.")
    return maps


def draw(image: Pixels, models: list[Loaded], maps: list[dict[str, Pixels]]) -> Any:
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
