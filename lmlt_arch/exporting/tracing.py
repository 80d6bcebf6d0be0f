"""Prepares the copy of a network that an exporter traces, and traces any module for ONNX."""

import copy
import logging
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmlt_arch.common.errors import UserError, require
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


def trace_model(module: nn.Module, example: Tensor, dynamic: bool) -> Any:
    """Returns a ModelProto. If it is `dynamic`, so is a batch of more than one image."""
    require("onnxscript", "onnx")
    sizes = {2: "height", 3: "width"} | ({0: "batch"} if len(example) > 1 else {})
    logging.disable(logging.WARNING)  # the exporter remarks on every operator it does not need
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            program: Any = torch.onnx.export(
                module.eval(),
                (example,),
                input_names=["input"],
                output_names=["output"],
                dynamic_shapes=(sizes,) if dynamic else None,
                opset_version=18,
                dynamo=True,
                verbose=False,
            )
    finally:
        logging.disable(logging.NOTSET)
    for node in program.model.graph:  # stack traces, with this machine's paths in them
        node.metadata_props.clear()
    return program.model_proto
