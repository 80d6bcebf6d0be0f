"""Classes that take a module's place and compute the same."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lmlt_arch.families.family import Family
from lmlt_arch.families.shallow_copy import shallow_copy

StandIns = Mapping[nn.Module, type[nn.Module]]


class UnroundedConv(nn.Conv2d):
    STANDS_FOR = nn.Conv2d

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.to(self.weight.dtype))


def unrounded_ends(family: Family[Any], network: nn.Module) -> StandIns:
    """Keeps the pixels and the residual stream out of autocast: it has fewer digits than they."""
    try:
        layers = family.float32_layers(network)
    except (AttributeError, LookupError, TypeError):  # a subclass has other ends
        convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
        layers = convolutions[:1] + convolutions[-1:]
    return {layer: UnroundedConv for layer in layers if type(layer) is nn.Conv2d}


def put_in(stand_ins: StandIns) -> None:
    for module, kind in stand_ins.items():
        module.__class__ = kind


@contextmanager
def standing_in(stand_ins: StandIns) -> Iterator[None]:
    """In the network itself, whose own code may keep things on its modules."""
    before = {module: type(module) for module in stand_ins}
    put_in(stand_ins)
    try:
        yield
    finally:
        put_in(before)


def shallow_copy_with(module: nn.Module, stand_ins: StandIns) -> nn.Module:
    """A copy with the same weights. The network keeps its own modules, for its own forward."""
    children = {
        name: child if child is None else shallow_copy_with(child, stand_ins)
        for name, child in module._modules.items()
    }
    if module not in stand_ins and children == module._modules:
        return module
    return shallow_copy(module, stand_ins.get(module), children)
