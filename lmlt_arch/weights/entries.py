"""The entries of a checkpoint that are not weights, and the prefixes that wrappers add to keys.

This file is copied into ComfyUI, so it imports only torch.
"""

import json
from typing import Any

from torch import Tensor

from lmlt_arch.families.sizes import StateDict

# The records that our checkpoints keep beside the weights.
NETWORK_KEY = "network_g"
TRAINING_KEY = "training"
RECORD_KEY = "lmlt_arch_record"  # repeats both inside a state dict, for hosts of spandrel
_COUNTERS = ("total_ops", "total_params", "n_averaged")  # thop and AveragedModel leave these


def record_in(state: StateDict) -> dict[str, Any]:
    """Returns the record in torch's metadata of a state dict, or nothing."""
    return getattr(state, "_metadata", {}).get("", {}).get(RECORD_KEY, {})


def decode_record(encoded: Tensor) -> dict[str, Any]:
    """Returns the record that a safetensors file holds as a tensor of JSON bytes."""
    return json.loads(bytes(encoded.int().tolist()))


def bare_key(key: object) -> str:
    """Removes the prefixes of `torch.compile` and `DataParallel`, in either order."""
    return str(key).removeprefix("_orig_mod.").removeprefix("module.").removeprefix("_orig_mod.")


def without_counters(state: StateDict) -> StateDict:
    return {key: t for key, t in state.items() if key.rpartition(".")[2] not in _COUNTERS}
