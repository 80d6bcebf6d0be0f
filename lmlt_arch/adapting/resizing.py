"""Builds a network of other sizes around the weights of a trained one."""

from typing import Any

import torch
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.families.family import Family
from lmlt_arch.weights.checkpoints import Fit

MAX_BLOCKS = 128


def resized(family: Family[Any], network: nn.Module, **sizes: int) -> nn.Module:
    """Returns a network with these sizes that has every weight of `network` that still fits."""
    state = network.state_dict()
    with torch.random.fork_rng(devices=[]):
        other = family.network(**family.read_options(state) | sizes)
    other.load_state_dict(Fit.of(other, state).matching, strict=False)
    return other.to(next(network.parameters())).eval().requires_grad_(False)


def deepened(family: Family[Any], network: nn.Module, count: int) -> nn.Module:
    """Adds blocks at even intervals. Each copies the one before it, and at first adds nothing."""
    blocks = family.blocks(network)
    if not len(blocks) <= count <= MAX_BLOCKS:
        raise UserError(f"--blocks must be from its own {len(blocks)} to {MAX_BLOCKS}.")
    deeper = resized(family, network, n_blocks=count)
    sources = [index * len(blocks) // count for index in range(count)]
    for index, block in enumerate(family.blocks(deeper)):
        block.load_state_dict(blocks[sources[index]].state_dict())
        if sources[index] in sources[:index]:
            for weight in nn.ModuleList(family.branch_ends(block)).parameters():
                weight.zero_()
            probe = torch.linspace(-1, 1, family.last_layer_of(network).in_channels * 64 * 64)
            probe = probe.view(1, -1, 64, 64).to(next(block.parameters()))
            if not torch.equal(block(probe), probe):
                raise UserError(f"This {family.name} cannot take a block that changes nothing.")
    return deeper
