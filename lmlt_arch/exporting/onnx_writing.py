"""Turns the values that a family has recorded into an ONNX model."""

import graphlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from lmlt_arch.common.errors import require
from lmlt_arch.families.onnx_graph import Value

OPSET = 17  # the first with LayerNormalization. The older it is, the more runtimes take it


def write_model(images: Value, output: Value) -> Any:
    """Returns a ModelProto. Equal constants, and equal operators on equal inputs, occur once."""
    onnx = require("onnx", "onnx")
    helper = onnx.helper
    kinds = onnx.TensorProto
    types = {torch.float32: kinds.FLOAT, torch.float16: kinds.FLOAT16, torch.int64: kinds.INT64}
    ends = (
        [helper.make_tensor_value_info(name, kinds.FLOAT, None)] for name in ("input", "output")
    )
    graph = helper.make_graph([], "network", *ends)
    names: dict[Value, str] = {images: "input"}
    constants: dict[Hashable, str] = {}
    nodes: dict[Hashable, Any] = {}

    def name_of(operand: Value | Tensor) -> str:
        if not isinstance(operand, Tensor):
            return names[operand]
        array = operand.numpy()
        key = (array.dtype, array.shape, array.tobytes())
        if key not in constants:
            constants[key] = f"constant_{len(constants)}"
            graph.initializer.append(onnx.numpy_helper.from_array(array, constants[key]))
        return constants[key]

    for value in _in_order(output):
        if value is images:
            continue
        inputs = [name_of(operand) for operand in value.inputs]
        key = (value.operator, value.outputs, *inputs, *value.attributes.items())
        if key not in nodes:
            name = f"{value.operator}_{len(nodes)}"
            outputs = (
                ["output"] if value is output else [f"{name}_{i}" for i in range(value.outputs)]
            )
            attributes = {k: types.get(v, v) for k, v in value.attributes.items()}
            nodes[key] = helper.make_node(value.operator, inputs, outputs, name, **attributes)
        names[value] = nodes[key].output[value.output]
    graph.node.extend(nodes.values())
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])


def _in_order(output: Value) -> list[Value]:
    """Returns all that the output needs, each after its inputs."""
    needs: dict[Value, list[Value]] = {}
    waiting = [output]
    while waiting:
        value = waiting.pop()
        if value not in needs:
            needs[value] = [operand for operand in value.inputs if isinstance(operand, Value)]
            waiting += needs[value]
    return list(graphlib.TopologicalSorter(needs).static_order())
