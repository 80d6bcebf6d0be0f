"""The optimizers that an option file may name: some of torch's, and one for each file here."""

from typing import Any

import torch

from lmlt_arch.common.registry import registered_in

_TORCH = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")
OPTIMIZERS: dict[str, Any] = {name: getattr(torch.optim, name) for name in _TORCH}
OPTIMIZERS |= registered_in(__name__)
