"""The models that a study sets side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from lmlt_arch.common.errors import UserError, suggestion
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.families import FAMILIES
from lmlt_arch.recipes.table import PUBLISHED
from lmlt_arch.weights import rebuilding


@dataclass(frozen=True)
class Model:
    label: str
    network: nn.Module

    @property
    def scale(self) -> int:
        return geometry_of(self.network).scale

    @property
    def channels(self) -> int:
        return geometry_of(self.network).channels


def _model(rebuilt: rebuilding.Rebuilt) -> Model:
    return Model(rebuilt.label, rebuilt.network)


def from_weights(source: str, file: Path | None = None, forced: Sequence[str] = ()) -> Model:
    return _model(rebuilding.rebuild(source, file, forced))


def from_options(file: Path, forced: Sequence[str], trained: bool) -> Model:
    return _model(rebuilding.from_options(file, forced, trained=trained))


def untrained(name: str) -> Model:
    """A published size, with random weights."""
    if name not in PUBLISHED:
        raise UserError(f"There is no size {name}. {suggestion(name, PUBLISHED)}")
    recipe = PUBLISHED[name]
    family = next(family for family in FAMILIES if family.name == recipe.kind)
    network = family.network(**recipe.settings, upscaling_factor=recipe.scale)
    return Model(name, network.eval().requires_grad_(False))


def is_own_module(module: nn.Module) -> bool:
    """Whether its class is the researcher's."""
    return type(module).__module__.partition(".")[0] not in ("torch", "basicsr", "lmlt_arch")


def common_scale(models: list[Model]) -> int:
    if len({model.scale for model in models}) > 1:
        listed = ", ".join(f"{model.label} is x{model.scale}" for model in models)
        raise UserError(f"Models side by side must share a scale, but {listed}.")
    return models[0].scale
