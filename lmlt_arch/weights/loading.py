"""Rebuilding a network from its weights alone."""

from pathlib import Path

import torch
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.families import FAMILIES, recognise
from lmlt_arch.families.family import StateDict
from lmlt_arch.weights.checkpoints import Fit, read_weights


def build(state: StateDict, source: object) -> nn.Module:
    """The network that these weights belong to, holding them. `source` names them in errors."""
    family = recognise(state)
    if family is None:
        names = " nor ".join(known.name for known in FAMILIES)
        raise UserError(f"{source} holds neither {names} weights.")
    try:
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random state alone
            network = family.network(**family.read_options(state))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{source} is not a whole {family.name}: {error}.") from None
    fit = Fit.of(network, state)
    if fit.gaps:
        raise UserError(f"{source} is not a whole {family.name}. Weights {fit.gaps}.")
    network.load_state_dict(fit.matching)
    return network.eval().requires_grad_(False)


def load_network(path: Path) -> nn.Module:
    """The network as `archs` defines it, not tuned."""
    return build(read_weights(path)[0], path)
