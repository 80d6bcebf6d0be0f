"""Registers the networks as spandrel architectures. Importing this needs spandrel."""

import functools
from contextlib import suppress
from pathlib import Path
from typing import Any

import spandrel
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.engine.fast_path import accelerate
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.families import FAMILIES, recognise
from lmlt_arch.families.family import Family
from lmlt_arch.families.sizes import StateDict
from lmlt_arch.weights.checkpoints import (
    Checkpoint,
    checkpoint_in,
    needs_record,
    read_checkpoint,
    with_record,
)
from lmlt_arch.weights.entries import NETWORK_KEY, RECORD_KEY, TRAINING_KEY, record_in
from lmlt_arch.weights.loading import from_state_dict, network_of

_TAGS = {"dim": "dim", "n_blocks": "nb"}


class _Architecture(spandrel.Architecture[Any]):
    def __init__(self, family: Family[Any]) -> None:
        super().__init__(id=family.name, detect=family.recognises)
        self.family = family

    def load(self, state_dict: StateDict) -> spandrel.ImageModelDescriptor[Any]:
        network = from_state_dict(state_dict, "The checkpoint")
        options = self.family.read_options(state_dict)
        tags = [f"{options[key]}{tag}" for key, tag in _TAGS.items() if key in options]
        return self.descriptor(network, tags)

    def descriptor(self, network: nn.Module, tags: list[str]) -> spandrel.ImageModelDescriptor[Any]:
        channels, scale, _ = geometry_of(network)
        return spandrel.ImageModelDescriptor(
            accelerate(network),
            network.state_dict(),
            architecture=self,
            purpose="SR" if scale > 1 else "Restoration",
            tags=tags,
            supports_half=False,
            supports_bfloat16=True,
            scale=scale,
            input_channels=channels,
            output_channels=channels,
            tiling=spandrel.ModelTiling["SUPPORTED" if self.family.tiles_alike else "DISCOURAGED"],
        )


@functools.cache
def register() -> None:
    """spandrel hands an architecture only the weights, so its loader is made to keep the record."""
    supports = (spandrel.ArchSupport.from_architecture(_Architecture(f)) for f in FAMILIES)
    spandrel.MAIN_REGISTRY.add(*supports, ignore_duplicates=True)
    upstream_read = spandrel.ModelLoader.load_state_dict_from_file
    upstream_load = spandrel.ModelLoader.load_from_state_dict

    @functools.wraps(upstream_read)
    def load_state_dict_from_file(loader: Any, path: str | Path) -> Any:
        state = upstream_read(loader, path)
        if recognise(state):
            with suppress(UserError):  # only spandrel knows its wrapping, so it is no file of ours
                checkpoint = read_checkpoint(Path(path))
                state.pop(RECORD_KEY, None)
                return with_record(state, _record_of(checkpoint))
        return state

    @functools.wraps(upstream_load)
    def load_from_state_dict(loader: Any, state_dict: Any) -> Any:
        weights = spandrel.canonicalize_state_dict(state_dict)
        family = recognise(weights)
        content = record_in(weights) | state_dict
        if not (family and content.keys() & {NETWORK_KEY, TRAINING_KEY, RECORD_KEY}):
            return upstream_load(loader, state_dict)
        checkpoint = checkpoint_in(content, Path("checkpoint"))
        if not needs_record(checkpoint.state, _record_of(checkpoint)):
            return upstream_load(loader, state_dict)
        network = network_of(checkpoint)
        descriptor = _Architecture(family).descriptor(network, [type(network).__name__])
        return descriptor.to(loader.device)

    spandrel.ModelLoader.load_state_dict_from_file = load_state_dict_from_file
    spandrel.ModelLoader.load_from_state_dict = load_from_state_dict


def _record_of(checkpoint: Checkpoint) -> dict[str, Any]:
    return {NETWORK_KEY: checkpoint.network_g, TRAINING_KEY: checkpoint.training}
