"""Exports a network to ONNX, and checks the result in ONNX Runtime.

A family writes its own graph, which is small and quick to make. Any other network is traced.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lmlt_arch.common.errors import UserError, require
from lmlt_arch.engine.devices import PRECISIONS
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.exporting.checking import (
    CHECKED_SHAPES,
    SINGLE_IMAGES,
    TRACED_SIZE,
    Export,
    Mismatch,
    Shape,
    as_mismatch,
    check,
)
from lmlt_arch.exporting.onnx_writing import write_model
from lmlt_arch.exporting.tracing import trace_model, traceable
from lmlt_arch.families import FAMILIES, family_of_class
from lmlt_arch.families.onnx_graph import Value
from lmlt_arch.weights.fusing import fused
from lmlt_arch.weights.input_range import input_range_of

IR_VERSION = 9  # the newest that ONNX Runtime 1.17, and so chaiNNer, reads


def export_onnx(network: nn.Module, size: tuple[int, int] | None, precision: str) -> Export:
    """Without a `size`, the model takes any."""
    require("onnx", "onnx")
    require("onnxruntime", "onnx")
    shapes = [(1, *size)] if size else CHECKED_SHAPES
    family = family_of_class(type(network))
    name = type(network).__name__
    if family and family.onnx_form:
        try:
            # An edit of the arch file shows best in float32, and at several sizes.
            model = _written(network, family.onnx_form, "float32")
            export = _checked(network, model, CHECKED_SHAPES)
        except Exception:  # after an edit, writing the graph may fail in any way
            print(f"This {name} does not compute what its family's ONNX graph does.")
        else:
            if size is None and precision == "float32":
                return export
            model = _written(network, family.onnx_form, precision)
            return _checked(network, model, shapes, precision)
    if precision != "float32":
        raise UserError(
            f"It is not known which parts of this {name} need float32. Leave out --precision."
        )

    print(f"Tracing {name}, which can take minutes.", flush=True)
    network = fused(network)
    if size:
        return _traced(network, (1, *size), shapes)
    try:
        return _traced(network, (2, *TRACED_SIZE), shapes)
    except Mismatch:
        if family:
            raise
        # Swin's `window_reverse`, which many networks copy, fixes the batch at the traced one.
        files, report = _traced(network, (1, *TRACED_SIZE), SINGLE_IMAGES)
        return Export(files, f"{report}, for one image at a time")


def _written(network: nn.Module, form: Any, precision: str) -> Any:
    images = Value("Input", torch.float32)
    scaling = input_range_of(network)
    if not scaling.normalizes:
        return write_model(images, form(network, images, PRECISIONS[precision]))
    mean, std = scaling.tensors(torch.empty(0))
    output = form(network, (images - mean) / std, PRECISIONS[precision])
    return write_model(images, output * std + mean)


def _traced(network: nn.Module, traced: Shape, shapes: Sequence[Shape]) -> Export:
    dynamic = traced not in shapes
    example = torch.rand(traced[0], geometry_of(network).channels, *traced[1:])
    with as_mismatch(f"A newer torch{', or --size,' if dynamic else ''} may succeed."):
        copied = traceable(network, example, (family.onnx_replacements for family in FAMILIES))
        return _checked(network, trace_model(copied, example, dynamic=dynamic), shapes)


def _checked(
    network: nn.Module, model: Any, shapes: Sequence[Shape], precision: str = "float32"
) -> Export:
    """Declares the model's input as open wherever `shapes` differ, and checks it at each."""
    model.ir_version = IR_VERSION
    channels, scale, _ = geometry_of(network)
    batch, height, width = (
        name if len(set(sizes)) > 1 else sizes[0]
        for name, *sizes in zip(("batch", "height", "width"), *shapes, strict=True)
    )
    larger = (f"{scale}*{s}" if isinstance(s, str) else scale * s for s in (height, width))
    _declare(model.graph.input[0], batch, channels, height, width)
    _declare(model.graph.output[0], batch, channels, *larger)

    content = model.SerializeToString()
    runtime = require("onnxruntime", "onnx")
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"input": images.numpy()})[0])

    return Export({".onnx": content}, check(network, "ONNX Runtime", run, shapes, precision))


def _declare(value: Any, *shape: int | str) -> None:
    declared = require("onnx", "onnx").helper.make_tensor_type_proto
    value.type.CopyFrom(declared(value.type.tensor_type.elem_type, shape))
