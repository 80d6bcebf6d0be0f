"""The networks as spandrel architectures. Importing this needs spandrel."""

from typing import Any

import spandrel

from lmlt_arch.engine.tuned import tune
from lmlt_arch.families import FAMILIES
from lmlt_arch.families.family import Family, StateDict
from lmlt_arch.weights.loading import build

_TAGS = {"dim": "dim", "n_blocks": "nb"}


class _Architecture(spandrel.Architecture[Any]):
    def __init__(self, family: Family[Any]) -> None:
        super().__init__(id=family.name, detect=family.recognises)
        self.family = family

    def load(self, state_dict: StateDict) -> spandrel.ImageModelDescriptor[Any]:
        options = self.family.read_options(state_dict)
        return spandrel.ImageModelDescriptor(
            tune(build(state_dict, "The checkpoint")),
            state_dict,
            architecture=self,
            purpose="SR" if options["upscaling_factor"] > 1 else "Restoration",
            tags=[f"{options[key]}{tag}" for key, tag in _TAGS.items() if key in options],
            supports_half=False,
            supports_bfloat16=True,
            scale=options["upscaling_factor"],
            input_channels=3,
            output_channels=3,
            tiling=spandrel.ModelTiling["SUPPORTED" if self.family.tiles_alike else "DISCOURAGED"],
        )


def register() -> None:
    supports = (spandrel.ArchSupport.from_architecture(_Architecture(f)) for f in FAMILIES)
    spandrel.MAIN_REGISTRY.add(*supports, ignore_duplicates=True)
