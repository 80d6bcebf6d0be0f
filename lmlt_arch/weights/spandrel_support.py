"""Registers the networks as spandrel architectures. Importing this needs spandrel."""

import functools
from pathlib import Path
from typing import Any

import spandrel
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.engine.fast_path import accelerate
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.families import FAMILIES, is_family_name, recognise
from lmlt_arch.families.family import Family, StateDict
from lmlt_arch.weights.checkpoints import read_checkpoint
from lmlt_arch.weights.input_range import InputRange
from lmlt_arch.weights.loading import from_state_dict, load_network

_TAGS = {"dim": "dim", "n_blocks": "nb"}


class _Architecture(spandrel.Architecture[Any]):
    def __init__(self, family: Family[Any]) -> None:
        super().__init__(id=family.name, detect=family.recognises)
        self.family = family

    def load(self, state_dict: StateDict) -> spandrel.ImageModelDescriptor[Any]:
        network = from_state_dict(state_dict, "The checkpoint")
        options = self.family.read_options(state_dict)
        tags = [f"{options[key]}{tag}" for key, tag in _TAGS.items() if key in options]
        return self.descriptor(network, state_dict, tags)

    def descriptor(
        self, network: nn.Module, state: StateDict, tags: list[str]
    ) -> spandrel.ImageModelDescriptor[Any]:
        channels, scale, _ = geometry_of(network)
        return spandrel.ImageModelDescriptor(
            accelerate(network),
            state,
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
    supports = (spandrel.ArchSupport.from_architecture(_Architecture(f)) for f in FAMILIES)
    spandrel.MAIN_REGISTRY.add(*supports, ignore_duplicates=True)
    upstream = spandrel.ModelLoader.load_from_file

    @functools.wraps(upstream)
    def load_from_file(loader: Any, path: str | Path) -> Any:
        """Also reads the checkpoint's record, since a subclass may have the same keys."""
        try:
            found = upstream(loader, path)
        except UserError:  # it has one of our networks' keys, but other layers
            if subclass := _subclass(Path(path)):
                return subclass.to(loader.device)
            raise
        ours = isinstance(found.architecture, _Architecture)
        subclass = _subclass(Path(path)) if ours else None
        return subclass.to(loader.device) if subclass else found

    spandrel.ModelLoader.load_from_file = load_from_file


def _subclass(path: Path) -> Any:
    """Returns a descriptor if the checkpoint records a subclass or a normalization."""
    try:
        checkpoint = read_checkpoint(path)
    except UserError:  # in a wrapping that only spandrel knows, so it is no file of ours
        return None
    family, recorded = recognise(checkpoint.state), checkpoint.network_g
    is_subclass = recorded and not is_family_name(recorded["type"])
    if family is None or not (is_subclass or InputRange.read(checkpoint.training).normalizes):
        return None
    network = load_network(path).network
    return _Architecture(family).descriptor(network, network.state_dict(), [type(network).__name__])
