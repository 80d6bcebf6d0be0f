"""Lets ComfyUI's "Load Upscale Model" take the weights of LMLT and ESCANet.

`basicsr install` copies this file into ComfyUI as a custom node, with the files that it imports.
There it needs only torch and spandrel. To remove it, delete its folder.
"""

from functools import partial, wraps
from typing import Any

import spandrel
from torch import Tensor, nn

from lmlt_arch.archs.escanet_arch import ESCANet
from lmlt_arch.archs.lmlt_arch import LMLT
from lmlt_arch.common.registry import FORK_SUFFIX, SUFFIX
from lmlt_arch.families.escanet import sizes as escanet_sizes
from lmlt_arch.families.lmlt import sizes as lmlt_sizes
from lmlt_arch.families.sizes import StateDict, stored_switches
from lmlt_arch.weights.entries import (
    NETWORK_KEY,
    RECORD_KEY,
    TRAINING_KEY,
    bare_key,
    decode_record,
    record_in,
    without_counters,
)

NODE_CLASS_MAPPINGS: dict[str, type] = {}  # ComfyUI asks for it, although this adds no node


class _Architecture(spandrel.Architecture[Any]):
    def __init__(self, network: type[nn.Module], sizes: Any, tiling: spandrel.ModelTiling) -> None:
        super().__init__(id=network.__name__, detect=sizes.recognises)
        self.network = network
        self.read_sizes = sizes.read_sizes
        self.tiling = tiling

    def load(self, state_dict: StateDict) -> spandrel.ImageModelDescriptor[Any]:
        return self.load_with_record(state_dict, {})

    def load_with_record(
        self, state: StateDict, record: dict[str, Any]
    ) -> spandrel.ImageModelDescriptor[Any]:
        trained_as = (record.get(NETWORK_KEY) or {}).get("type", self.id)
        if trained_as not in (self.id, self.id + FORK_SUFFIX, self.id + SUFFIX):
            raise ValueError(
                f"These are the weights of {trained_as}, whose code ComfyUI does not have. "
                f"They would give a wrong image as a plain {self.id}."
            )
        options = self.read_sizes(state) | stored_switches(state)
        network = self.network(**options).eval()
        scale = options["upscaling_factor"]
        is_grey = options["in_chans"] == 1
        channels = 3 if is_grey else options["in_chans"]
        return spandrel.ImageModelDescriptor(
            network,
            state,
            architecture=self,
            purpose="SR" if scale > 1 else "Restoration",
            tags=[],
            supports_half=False,
            supports_bfloat16=True,
            scale=scale,
            input_channels=channels,
            output_channels=channels,
            tiling=self.tiling,
            call_fn=partial(_call, is_grey, record.get(TRAINING_KEY) or {}),
        )


def _call(is_grey: bool, training: dict[str, Any], network: nn.Module, images: Tensor) -> Tensor:
    """Scales the images as in training. A grey network gets each channel on its own."""
    mean = images.new_tensor(training.get("mean") or [0.0]).view(-1, 1, 1)
    std = images.new_tensor(training.get("std") or [1.0]).view(-1, 1, 1)
    planes = images.flatten(0, 1)[:, None] if is_grey else images
    output = network((planes - mean) / std) * std + mean
    return output.reshape(*images.shape[:2], *output.shape[2:])


_ARCHITECTURES = (
    _Architecture(LMLT, lmlt_sizes, spandrel.ModelTiling.SUPPORTED),
    _Architecture(ESCANet, escanet_sizes, spandrel.ModelTiling.DISCOURAGED),
)


def _weights_and_record(content: Any) -> tuple[StateDict, dict[str, Any]]:
    """The record is beside the weights, in their metadata, or in safetensors a tensor."""
    entries = spandrel.canonicalize_state_dict(content)
    record = record_in(entries) | dict(content)
    state = {bare_key(key): entry for key, entry in entries.items() if isinstance(entry, Tensor)}
    if RECORD_KEY in state:
        record |= decode_record(state.pop(RECORD_KEY))
    return without_counters(state), record


_upstream_load = spandrel.ModelLoader.load_from_state_dict


@wraps(_upstream_load)
def _load_from_state_dict(loader: Any, state_dict: Any) -> Any:
    state, record = _weights_and_record(state_dict)
    for architecture in _ARCHITECTURES:
        if architecture.detect(state):
            return architecture.load_with_record(state, record).to(loader.device)
    return _upstream_load(loader, state_dict)


# An architecture in spandrel's registry would get the weights without their record.
spandrel.ModelLoader.load_from_state_dict = _load_from_state_dict
