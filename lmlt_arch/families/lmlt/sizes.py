"""Recognises LMLT's weights, and reads its arguments off them."""

from typing import Any

from lmlt_arch.families.sizes import StateDict, ratio, trunk_sizes


def recognises(state: StateDict) -> bool:
    return "to_feat.weight" in state and "feats.0.lhsb.mfr.0.qkv.weight" in state


def read_sizes(state: StateDict) -> dict[str, Any]:
    sizes = trunk_sizes(state, "to_feat", "feats", "to_img.0")
    return sizes | {"ffn_scale": ratio(len(state["feats.0.ccm.ccm.0.weight"]), sizes["dim"])}
