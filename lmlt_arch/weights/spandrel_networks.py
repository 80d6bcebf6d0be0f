"""Runs other people's checkpoints through the architectures that spandrel recognises."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.common.errors import UserError, as_user_error, require
from lmlt_arch.engine.geometry import Geometry, any_size, mirror_to_multiple
from lmlt_arch.weights.checkpoints import Checkpoint, read_checkpoint
from lmlt_arch.weights.entries import without_counters
from lmlt_arch.weights.limits import within_limits


class SpandrelNetwork(nn.Module):
    """Does what calling spandrel's descriptor does, but passes gradients and does not clamp."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        found = _descriptor(checkpoint)
        self.model = found.model
        self.sizes = found.size_requirements
        self.call = _Call(checkpoint.path.absolute(), checkpoint.key, found._call_fn)
        any_size(self, Geometry(found.input_channels, found.scale))
        self.scale = found.scale
        self.architecture = found.architecture.name

    def state_dict(self, *arguments: Any, **settings: Any) -> Any:
        """Keeps the keys that spandrel recognises."""
        return self.model.state_dict(*arguments, **settings)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        if self.sizes.square or min(height, width) < self.sizes.minimum:
            right, bottom = self.sizes.get_padding(width, height)
            reflected = (0, min(right, width - 1), 0, min(bottom, height - 1))
            rest = (0, right - reflected[1], 0, bottom - reflected[3])
            x = F.pad(F.pad(x, reflected, "reflect"), rest, "replicate")
        elif self.sizes.multiple_of > 1:  # in this form, an export holds for any size
            x = mirror_to_multiple(x, self.sizes.multiple_of)
        output = self.call.function(self.model, x.clone())  # RCAN scales its input in place
        return output[..., : height * self.scale, : width * self.scale]


class _Call:
    """Holds the way an architecture is called. That is a local function, which has no pickle."""

    def __init__(self, path: Path, key: str | None, function: Any = None) -> None:
        self.source = path, key
        self.function = function or _descriptor(read_checkpoint(path, key))._call_fn

    def __reduce__(self) -> tuple[Any, ...]:
        return _Call, self.source

    def __deepcopy__(self, _: object) -> "_Call":
        return self


def _descriptor(checkpoint: Checkpoint) -> Any:
    """spandrel gets only the tensors, so its own unpickler never sees the file."""
    spandrel = require("spandrel", "spandrel")
    path = checkpoint.path
    with as_user_error("Building it with spandrel failed"), within_limits(path):
        try:
            with torch.random.fork_rng(devices=[]):
                state = without_counters(checkpoint.state)
                found = spandrel.ModelLoader().load_from_state_dict(state)
        except spandrel.UnsupportedModelError:
            raise UserError("Nor does spandrel recognise them.") from None
    is_image_model = isinstance(found, spandrel.ImageModelDescriptor)
    if not is_image_model or found.input_channels != found.output_channels:
        raise UserError(
            f"To spandrel they are {found.architecture.name}, which does not turn an image "
            "into one with the same channels."
        )
    return found
