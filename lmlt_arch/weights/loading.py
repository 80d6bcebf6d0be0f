"""Rebuilding a network from its weights alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.families import FAMILIES, recognise
from lmlt_arch.families.family import StateDict
from lmlt_arch.weights.checkpoints import Checkpoint, Fit
from lmlt_arch.weights.limits import MAX_PARAMETERS, TooLarge, within_limits

SUFFIX = "_lmlt_arch"  # under this second name ours are registered where a fork owns the first
_SLACK = 10**7  # parameters, so that a file which only lacks some is told which
_ADVICE = "If it is another network's, pass its option file with -opt (opt= in Python)."


def names_a_family(network_g: Mapping[str, Any]) -> bool:
    return any(network_g["type"] in (f.name, f.name + SUFFIX) for f in FAMILIES)


def is_ours(checkpoint: Checkpoint) -> bool:
    """Whether the weights alone say what it is. A subclass may have the same keys."""
    return checkpoint.network_g is None or names_a_family(checkpoint.network_g)


def build(state: StateDict, source: object) -> nn.Module:
    """The network that these weights belong to, holding them. `source` names them in errors."""
    family = recognise(state)
    if family is None:
        names = " nor ".join(known.name for known in FAMILIES)
        raise UserError(f"{source} holds neither {names} weights. {_ADVICE}")
    # The sizes are read off a few shapes, which may describe far more than the file holds.
    limit = min(sum(tensor.numel() for tensor in state.values()) + _SLACK, MAX_PARAMETERS)
    try:
        # Loading leaves the caller's random state alone.
        with torch.random.fork_rng(devices=[]), within_limits(f"The network of {source}", limit):
            network = family.network(**family.read_options(state))
    except TooLarge:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{source} is not a whole {family.name}: {error}. {_ADVICE}") from None
    fit = Fit.of(network, state)
    if fit.gaps:
        raise UserError(f"{source} is not a whole {family.name}. Weights {fit.gaps}. {_ADVICE}")
    network.load_state_dict(fit.matching)
    return network.eval().requires_grad_(False)
