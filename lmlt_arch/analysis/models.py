"""Helpers for the networks that a study sets side by side."""

from torch import nn

from lmlt_arch.common.errors import UserError, suggestion
from lmlt_arch.families import FAMILIES
from lmlt_arch.recipes.table import PUBLISHED
from lmlt_arch.weights.loading import Loaded


def untrained(name: str) -> Loaded:
    """Builds a published size with random weights."""
    if name not in PUBLISHED:
        raise UserError(f"There is no size {name}. {suggestion(name, PUBLISHED)}")
    recipe = PUBLISHED[name]
    family = next(family for family in FAMILIES if family.name == recipe.kind)
    network = family.network(**recipe.settings, upscaling_factor=recipe.scale)
    return Loaded(name, network.eval().requires_grad_(False))


def is_own_module(module: nn.Module) -> bool:
    """Whether the module's class is the user's, and not a library's."""
    return type(module).__module__.partition(".")[0] not in ("torch", "basicsr", "lmlt_arch")


def common_scale(models: list[Loaded]) -> int:
    if len({model.scale for model in models}) > 1:
        listed = ", ".join(f"{model.label} is x{model.scale}" for model in models)
        raise UserError(f"Models side by side must share a scale, but {listed}.")
    return models[0].scale
