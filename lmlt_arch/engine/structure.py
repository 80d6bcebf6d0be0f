"""Checks that a network has exactly the modules and settings that its family builds.

It is compared with a new network of the sizes that its weights show, so no list of the edits that
matter has to be kept. Whether its code is still ours is for edits.py to find.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lmlt_arch.families import family_of_class
from lmlt_arch.families.family import Family
from lmlt_arch.families.sizes import VARIANT_KEY

_BOOKKEEPING = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Unmodified:
    """A network that was found as its family builds it, with weights of one type on one device."""

    family: Family[Any]
    network: nn.Module
    options: dict[str, Any]
    weights: list[Tensor]  # one that stands in two places is listed twice

    @property
    def channels(self) -> int:
        return self.options.get("in_chans", 3)

    @property
    def device(self) -> torch.device:
        return self.weights[0].device

    @property
    def dtype(self) -> torch.dtype:
        return self.weights[0].dtype

    def padded_pixels(self, images: Tensor) -> int:
        """Returns the number of pixels once the images are padded to whole cells."""
        n, _, h, w = images.shape
        cell = self.family.cell
        return n * (h + -h % cell) * (w + -w % cell)


@dataclass(frozen=True)
class Modified:
    reason: str


@dataclass(frozen=True)
class _Pattern:
    kind: type[nn.Module]
    children: list[str]
    shapes: dict[str, torch.Size | None]
    settings: dict[str, object]
    inherited: frozenset[str]  # names that an attribute of the instance would hide


def replaced_class(module: nn.Module) -> type[nn.Module]:
    """Returns the class that the module's own class `REPLACES`, or else that class itself."""
    return vars(type(module)).get("REPLACES", type(module))


def examine(network: nn.Module, overridden: Collection[str] = ()) -> Unmodified | Modified:
    """Checks the network. `overridden` names the methods that the caller itself has replaced."""
    family = family_of_class(type(network))
    if family is None:
        return Modified(f"{type(network).__name__} is not a network of this package")
    modules = dict(network.named_modules(remove_duplicate=False))
    weights: dict[str, Tensor] = {
        f"{path}.{name}" if path else name: weight
        for path, module in modules.items()
        for name, weight in _parameters(module).items()
        if weight is not None
    }
    switches = network._buffers.get(VARIANT_KEY)
    try:
        options = family.read_options(
            weights if switches is None else weights | {VARIANT_KEY: switches}
        )
        patterns = _patterns(family, *options.items())
    except (KeyError, TypeError, ValueError, ZeroDivisionError, RuntimeError):
        return Modified("its layers were changed")

    # A parent comes before its children, so a path is reached only if it is in `patterns`.
    for path, module in modules.items():
        if not _matches(module, patterns[path], () if path else overridden):
            return Modified(f"{path or 'its top level'} was changed")
    if not {type(weight) for weight in weights.values()} <= {nn.Parameter, Tensor}:
        return Modified("its weights are not plain tensors")
    if len({(weight.dtype, weight.device) for weight in weights.values()}) > 1:
        return Modified("its weights are of several types or devices")
    return Unmodified(family, network, options, list(weights.values()))


@functools.lru_cache(maxsize=32)
def _patterns(family: Family[Any], *options: tuple[str, Any]) -> dict[str, _Pattern]:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):  # the meta device is slower
        network = family.network(**dict(options))
    ignored = _BOOKKEEPING | family.training_settings
    inherited = {kind: frozenset(dir(kind)) for kind in set(map(type, network.modules()))}
    return {
        path: _Pattern(
            type(module),
            _children(module),
            _shapes(module),
            {k: v for k, v in vars(module).items() if k not in ignored},
            inherited[type(module)],
        )
        for path, module in network.named_modules(remove_duplicate=False)
    }


def _children(module: nn.Module) -> list[str]:
    return [name for name, child in module._modules.items() if child is not None]


def _parameters(module: nn.Module) -> dict[str, Any]:
    """Returns the parameters, including those that a `DataParallel` replica keeps elsewhere."""
    former = vars(module).get("_former_parameters")
    return {**module._parameters, **former} if former else module._parameters


def _shapes(module: nn.Module) -> dict[str, torch.Size | None]:
    return {name: None if p is None else p.shape for name, p in _parameters(module).items()}


def _matches(module: nn.Module, pattern: _Pattern, overridden: Collection[str]) -> bool:
    attributes = vars(module)
    for name, wanted in pattern.settings.items():
        found = attributes.get(name, ...)
        if type(found) is not type(wanted) or found != wanted:
            return False
    return (
        replaced_class(module) is pattern.kind
        and _children(module) == pattern.children
        and _shapes(module) == pattern.shapes
        and pattern.inherited.isdisjoint(attributes.keys() - overridden)
    )
