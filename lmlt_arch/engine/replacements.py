"""Classes that take a module's place and compute the same."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lmlt_arch.families.family import Family
from lmlt_arch.families.shallow_copy import shallow_copy

Replacements = Mapping[nn.Module, type[nn.Module]]


class UnroundedConv(nn.Conv2d):
    REPLACES = nn.Conv2d

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.to(self.weight.dtype))


def unrounded_ends(family: Family[Any], network: nn.Module) -> Replacements:
    """Keeps the pixels and the residual stream out of autocast: it has fewer digits than they."""
    try:
        layers = family.float32_layers(network)
    except (AttributeError, LookupError, TypeError):  # a subclass has other ends
        convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
        layers = convolutions[:1] + convolutions[-1:]
    return {layer: UnroundedConv for layer in layers if type(layer) is nn.Conv2d}


def set_classes(replacements: Replacements) -> None:
    for module, kind in replacements.items():
        module.__class__ = kind


@contextmanager
def with_classes(replacements: Replacements) -> Iterator[None]:
    """In the network itself, whose own code may keep things on its modules."""
    before = {module: type(module) for module in replacements}
    set_classes(replacements)
    try:
        yield
    finally:
        set_classes(before)


def shallow_copy_with(module: nn.Module, replacements: Replacements) -> nn.Module:
    """A copy with the same weights. The network keeps its own modules, for its own forward."""
    children = {
        name: child if child is None else shallow_copy_with(child, replacements)
        for name, child in module._modules.items()
    }
    if module not in replacements and children == module._modules:
        return module
    return shallow_copy(module, replacements.get(module), children)
