"""The networks as spandrel architectures. Importing this needs spandrel."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import spandrel
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.engine.derived import tune_any
from lmlt_arch.engine.tuned import tune
from lmlt_arch.families import FAMILIES
from lmlt_arch.families.family import Family, StateDict
from lmlt_arch.weights.checkpoints import read_checkpoint
from lmlt_arch.weights.loading import build, is_ours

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
            input_channels=options.get("in_chans", 3),
            output_channels=options.get("in_chans", 3),
            tiling=spandrel.ModelTiling["SUPPORTED" if self.family.tiles_alike else "DISCOURAGED"],
        )


@functools.cache
def register(load_network: Callable[[Path], nn.Module]) -> None:
    supports = (spandrel.ArchSupport.from_architecture(_Architecture(f)) for f in FAMILIES)
    spandrel.MAIN_REGISTRY.add(*supports, ignore_duplicates=True)
    upstream = spandrel.ModelLoader.load_from_file

    @functools.wraps(upstream)
    def load_from_file(loader: Any, path: str | Path) -> Any:
        """An architecture is shown only the weights, and a subclass may have the same keys."""
        found: Any = upstream(loader, path)
        if isinstance(found.architecture, _Architecture) and _is_a_subclass(Path(path)):
            found._model = tune_any(load_network(Path(path)).to(found.device))
        return found

    spandrel.ModelLoader.load_from_file = load_from_file


def _is_a_subclass(path: Path) -> bool:
    try:
        return not is_ours(read_checkpoint(path))
    except UserError:  # in a wrapping that only spandrel knows, so it is no file of ours
        return False
