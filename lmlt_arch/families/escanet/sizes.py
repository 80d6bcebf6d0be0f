"""Recognises ESCANet's weights, and reads its arguments off them."""

from typing import Any

from lmlt_arch.families.sizes import StateDict, ratio, trunk_sizes


def recognises(state: StateDict) -> bool:
    parts = ("unimix.0.se_block.", "unimix.0.ce_block.")
    return "head.weight" in state and any(key.startswith(parts) for key in state)


def read_sizes(state: StateDict) -> dict[str, Any]:
    sizes: dict[str, Any] = trunk_sizes(state, "head", "unimix", "tail.0")
    normed = any(f"unimix.0.{part}_block.0.weight" in state for part in ("se", "ce"))
    sem, cem = (f"unimix.0.{part}_block{'.1' if normed else ''}" for part in ("se", "ce"))
    entry = state[f"{sem}.ccm.weight" if f"{sem}.ccm.weight" in state else f"{cem}.proj.weight"]
    sizes |= {"layer_norm": normed, "layout": "split" if len(entry) == sizes["dim"] else "wide"}
    if f"{cem}.path_q.1.weight" in state:
        sizes["expand_rate"] = ratio(len(state[f"{cem}.path_q.1.weight"]), sizes["dim"])
    return sizes
