"""Prepares the copy of a network that an exporter traces."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmlt_arch.common.errors import UserError
from lmlt_arch.families.family import Replacements


class _RefuseNewWeights(TorchFunctionMode):
    """Torch's exporter ends in a segmentation fault on a forward that replaces a weight's data."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_setter = getattr(func, "__name__", None) == "__set__" and func.__self__ is Tensor.data
        if is_setter and isinstance(args[0], nn.Parameter):
            raise UserError(
                "The network cannot be exported, since its forward assigns to the `.data` of a "
                "weight. If that merges branches, move it into a method switch_to_deploy(), which "
                "is called before the export."
            )
        return func(*args, **(kwargs or {}))


def traceable(network: nn.Module, example: Tensor, tables: Iterable[Replacements]) -> nn.Module:
    """Each table maps a class to the one whose forward is traced in its place."""
    copied = copy.deepcopy(network)
    with torch.no_grad(), _RefuseNewWeights():
        copied(example.clone())
    replacements = {kind: other for table in tables for kind, other in table.items()}
    for module in copied.modules():
        module.__class__ = replacements.get(type(module), type(module))
    return copied
