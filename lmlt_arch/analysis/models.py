"""The models that a study sets side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from lmlt_arch.common.errors import UserError, nearest
from lmlt_arch.data.download import weights_file
from lmlt_arch.families import FAMILIES
from lmlt_arch.families.family import scale_of
from lmlt_arch.recipes.table import PUBLISHED
from lmlt_arch.weights.loading import load_network


@dataclass(frozen=True)
class Model:
    label: str
    network: nn.Module
    scale: int


def from_weights(source: str) -> Model:
    path = weights_file(source)
    network = load_network(path)
    run = path.absolute().parent.parent.name if path.parent.name == "models" else ""
    label = run if run and path.stem == "net_g_latest" else f"{run} {path.stem}".strip()
    return Model(label, network, scale_of(network))


def from_options(file: Path, forced: Sequence[str], trained: bool) -> Model:
    from lmlt_arch.plugin.networks import from_option_file  # only this needs BasicSR

    return Model(*from_option_file(file, forced, trained))


def untrained(name: str) -> Model:
    """A published size, with random weights."""
    if name not in PUBLISHED:
        raise UserError(f"There is no size {name}. {nearest(name, PUBLISHED)}")
    recipe = PUBLISHED[name]
    family = next(family for family in FAMILIES if family.name == recipe.kind)
    network = family.network(**recipe.settings, upscaling_factor=recipe.scale)
    return Model(name, network.eval().requires_grad_(False), recipe.scale)


def common_scale(models: list[Model]) -> int:
    if len({model.scale for model in models}) > 1:
        listed = ", ".join(f"{model.label} is x{model.scale}" for model in models)
        raise UserError(f"Models side by side must share a scale, but {listed}.")
    return models[0].scale
