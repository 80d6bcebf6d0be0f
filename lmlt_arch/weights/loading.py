"""Rebuilding a network from its weights alone."""

import json
import math
from pathlib import Path
from typing import Any

import torch

from lmlt_arch.archs.escanet_arch import ESCANet
from lmlt_arch.archs.lmlt_arch import LMLT
from lmlt_arch.common.errors import UserError
from lmlt_arch.weights.checkpoints import VARIANT_KEY, Fit, StateDict, read_weights

Network = LMLT | ESCANet


def recognise(state: StateDict) -> type[Network] | None:
    if "to_feat.weight" in state and "feats.0.lhsb.mfr.0.qkv.weight" in state:
        return LMLT
    parts = ("unimix.0.se_block.", "unimix.0.ce_block.")
    if "head.weight" in state and any(key.startswith(parts) for key in state):
        return ESCANet
    return None


def stored_switches(state: StateDict) -> dict[str, Any]:
    return json.loads(bytes(state[VARIANT_KEY].int().tolist())) if VARIANT_KEY in state else {}


def _ratio(hidden: int, dim: int) -> float:
    """A ratio that gives `hidden` back after the networks round it down."""
    return hidden / dim if int(dim * (hidden / dim)) == hidden else (hidden + 0.5) / dim


def read_options(state: StateDict) -> dict[str, Any]:
    """The `network_g` options, less `type`, of weights that `recognise` knows."""
    lmlt = recognise(state) is LMLT
    first, blocks, last = ("to_feat", "feats", "to_img") if lmlt else ("head", "unimix", "tail")
    dim = len(state[f"{first}.weight"])
    options: dict[str, Any] = {
        "dim": dim,
        "n_blocks": len({key.split(".")[1] for key in state if key.startswith(f"{blocks}.")}),
        "upscaling_factor": math.isqrt(len(state[f"{last}.0.weight"]) // 3),
    }
    if lmlt:
        options["ffn_scale"] = _ratio(len(state["feats.0.ccm.ccm.0.weight"]), dim)
    else:
        normed = any(f"unimix.0.{part}_block.0.weight" in state for part in ("se", "ce"))
        sem, cem = (f"unimix.0.{part}_block{'.1' if normed else ''}" for part in ("se", "ce"))
        entry = state[f"{sem}.ccm.weight" if f"{sem}.ccm.weight" in state else f"{cem}.proj.weight"]
        options |= {"layer_norm": normed, "layout": "split" if len(entry) == dim else "wide"}
        if f"{cem}.path_q.1.weight" in state:
            options["expand_rate"] = _ratio(len(state[f"{cem}.path_q.1.weight"]), dim)
    return options | stored_switches(state)


def build(state: StateDict, source: object) -> Network:
    """The network that these weights belong to, holding them. `source` names them in errors."""
    kind = recognise(state)
    if kind is None:
        raise UserError(f"{source} holds neither LMLT nor ESCANet weights.")
    try:
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random state alone
            network = kind(**read_options(state))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{source} is not a whole {kind.__name__}: {error}.") from None
    fit = Fit.of(network, state)
    if fit.gaps:
        raise UserError(f"{source} is not a whole {kind.__name__}. Weights {fit.gaps}.")
    network.load_state_dict(fit.matching)
    return network.eval().requires_grad_(False)


def load_network(path: Path) -> Network:
    """The network as `archs` defines it, not tuned."""
    return build(read_weights(path)[0], path)
