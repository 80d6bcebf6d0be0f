"""Both networks as spandrel architectures. Importing this needs spandrel."""

from typing import Any

import spandrel

from lmlt_arch.archs.escanet_arch import ESCANet
from lmlt_arch.archs.lmlt_arch import LMLT
from lmlt_arch.engine.tuned import tune
from lmlt_arch.weights.checkpoints import StateDict
from lmlt_arch.weights.loading import Network, build, read_options, recognise


class _Architecture(spandrel.Architecture[Any]):
    def __init__(self, kind: type[Network]) -> None:
        super().__init__(id=kind.__name__, detect=lambda state: recognise(state) is kind)

    def load(self, state_dict: StateDict) -> spandrel.ImageModelDescriptor[Any]:
        options = read_options(state_dict)
        return spandrel.ImageModelDescriptor(
            tune(build(state_dict, "The checkpoint")),
            state_dict,
            architecture=self,
            purpose="SR" if options["upscaling_factor"] > 1 else "Restoration",
            tags=[f"{options['dim']}dim", f"{options['n_blocks']}nb"],
            supports_half=False,
            supports_bfloat16=True,
            scale=options["upscaling_factor"],
            input_channels=3,
            output_channels=3,
            # ESCANet takes means over the whole image, so tiles come out unlike one another.
            tiling=spandrel.ModelTiling["SUPPORTED" if self.id == "LMLT" else "DISCOURAGED"],
        )


def register() -> None:
    supports = (spandrel.ArchSupport.from_architecture(_Architecture(k)) for k in (LMLT, ESCANet))
    spandrel.MAIN_REGISTRY.add(*supports, ignore_duplicates=True)
