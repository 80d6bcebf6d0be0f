"""Helpers that read a network's arguments off its weights.

This file and the families' own `sizes.py` are copied into ComfyUI, so they import only torch.
"""

import json
import math
from typing import Any

from torch import Tensor

StateDict = dict[str, Tensor]

VARIANT_KEY = "switches"


def stored_switches(state: StateDict) -> dict[str, Any]:
    """Returns the switches that the weights of a variant carry. Other weights have none."""
    stored = state.get(VARIANT_KEY)
    return {} if stored is None else json.loads(bytes(stored.int().tolist()))


def trunk_sizes(state: StateDict, first: str, blocks: str, last: str) -> dict[str, int]:
    """Returns the sizes of a trunk: a first convolution, numbered blocks and a last convolution."""
    dim, channels = state[f"{first}.weight"].shape[:2]
    children = {key.split(".")[1] for key in state if key.startswith(f"{blocks}.")}
    return {
        "dim": dim,
        "in_chans": channels,
        "n_blocks": sum(name.isdigit() for name in children),
        "upscaling_factor": math.isqrt(len(state[f"{last}.weight"]) // channels),
    }


def ratio(hidden: int, dim: int) -> float:
    """Returns a ratio that gives `hidden` back after a network rounds it down."""
    return hidden / dim if int(dim * (hidden / dim)) == hidden else (hidden + 0.5) / dim
