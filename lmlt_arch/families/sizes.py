"""Reading sizes off weights."""

import math

from lmlt_arch.families.family import StateDict


def trunk_sizes(state: StateDict, first: str, blocks: str, last: str) -> dict[str, int]:
    """Of a convolution, numbered blocks, and a convolution that a pixel shuffle follows."""
    dim, channels = state[f"{first}.weight"].shape[:2]
    return {
        "dim": dim,
        "in_chans": channels,
        "n_blocks": len({key.split(".")[1] for key in state if key.startswith(f"{blocks}.")}),
        "upscaling_factor": math.isqrt(len(state[f"{last}.weight"]) // channels),
    }


def ratio(hidden: int, dim: int) -> float:
    """A ratio that gives `hidden` back after a network rounds it down."""
    return hidden / dim if int(dim * (hidden / dim)) == hidden else (hidden + 0.5) / dim
