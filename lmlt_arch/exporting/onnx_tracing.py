"""Turns any module into an ONNX model through torch's exporter."""

import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lmlt_arch.common.errors import require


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
