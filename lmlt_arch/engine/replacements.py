"""Swaps the classes of modules for others that compute the same."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lmlt_arch.families.family import Family
from lmlt_arch.families.parts import shallow_copy

Replacements = Mapping[nn.Module, type[nn.Module]]


class Float32Conv(nn.Conv2d):
    REPLACES = nn.Conv2d

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.to(self.weight.dtype))


def float32_ends(family: Family[Any], network: nn.Module) -> Replacements:
    """Keeps the first and last convolution out of autocast, which has too few digits for pixels."""
    try:
        layers = family.float32_layers(network)
    except (AttributeError, LookupError, TypeError):  # a subclass has other ends
        convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
        layers = convolutions[:1] + convolutions[-1:]
    return {layer: Float32Conv for layer in layers if type(layer) is nn.Conv2d}


def set_classes(replacements: Replacements) -> None:
    for module, kind in replacements.items():
        module.__class__ = kind


@contextmanager
def with_classes(replacements: Replacements) -> Iterator[None]:
    """Swaps the classes inside the block, in the network itself and not in a copy."""
    before = {module: type(module) for module in replacements}
    set_classes(replacements)
    try:
        yield
    finally:
        set_classes(before)


def shallow_copy_with(module: nn.Module, replacements: Replacements) -> nn.Module:
    """Returns a copy with these classes that shares the weights. The original is not changed."""
    children = {
        name: child if child is None else shallow_copy_with(child, replacements)
        for name, child in module._modules.items()
    }
    if module not in replacements and children == module._modules:
        return module
    return shallow_copy(module, replacements.get(module), children)
