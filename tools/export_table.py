"""Exports a checkpoint, and measures each runtime against PyTorch, for docs/export.md."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import runtimes
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from runtimes import Arrays

from lmlt_arch import cli
from lmlt_arch.metrics.standard import standard_scores
from lmlt_arch.weights.loading import load_network


def rounding_every_result(model: Path, inputs: Arrays) -> Arrays:
    """On a CPU, ONNX Runtime computes a float16 graph in float32. This rounds as a GPU would."""
    proto = onnx.shape_inference.infer_shapes(onnx.load(model))
    graph = proto.graph
    full = TensorProto.FLOAT
    half = TensorProto.FLOAT16
    halves = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == half}
    for weight in graph.initializer:
        if weight.data_type == half:
            values = numpy_helper.to_array(weight).astype(np.float32)
            weight.CopyFrom(numpy_helper.from_array(values, weight.name))
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in halves:
                if node.op_type == "Cast":
                    node.attribute[0].i = full
                node.output[index] = f"{name}_exact"
                nodes.append(helper.make_node("Cast", [f"{name}_exact"], [f"{name}_half"], to=half))
                nodes.append(helper.make_node("Cast", [f"{name}_half"], [name], to=full))
    rounding = helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    proto.graph.CopyFrom(rounding)
    copy = model.with_name("rounding.onnx")
    onnx.save(proto, copy)
    return runtimes.onnx_runtime(copy, inputs)


ONNX = "float32.onnx"
HALF_ONNX = "float16.onnx"
NCNN = "float32.param"
ROWS: dict[str, tuple[str, Callable[[Path, Arrays], Arrays]]] = {
    "onnxruntime": (ONNX, runtimes.onnx_runtime),
    "onnxruntime-1.17": (ONNX, runtimes.onnx_runtime_1_17),
    "openvino": (ONNX, runtimes.openvino),
    "float16": (HALF_ONNX, rounding_every_result),
    "wasm": (ONNX, partial(runtimes.browser, provider="wasm")),
    "ncnn": (NCNN, runtimes.ncnn),
    "vulkan": (NCNN, partial(runtimes.ncnn, vulkan=True)),
    "vulkan-float16": (NCNN, partial(runtimes.ncnn, vulkan=True, half=True)),
    "webgpu": (ONNX, partial(runtimes.browser, provider="webgpu", bundle="ort.webgpu.min.mjs")),
}


def read(folder: Path) -> Arrays:
    images = (np.array(Image.open(file).convert("RGB")) for file in sorted(folder.iterdir()))
    return [np.ascontiguousarray(x.transpose(2, 0, 1)[None], np.float32) / 255 for x in images]


def psnr(outputs: Arrays, ground_truths: Arrays, scale: int) -> float:
    """Returns the mean PSNR of the outputs, once they are rounded to 8 bits."""
    scores = []
    for output, gt in zip(outputs, ground_truths, strict=True):
        h, w = output.shape[2:]
        result, cropped = (
            (images[0, :, :h, :w].transpose(1, 2, 0).clip(0, 1) * 255).round().astype(np.uint8)
            for images in (output, gt)
        )
        scores.append(standard_scores(result, cropped, scale)[0])
    return float(np.mean(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--images", type=Path, default=Path("datasets/benchmark/Set5"))
    args = parser.parse_args()

    loaded = load_network(args.weights)
    inputs = read(args.images / f"LR_bicubic/X{loaded.scale}")
    gts = read(args.images / "HR")
    expected = [loaded.network(torch.from_numpy(images)).numpy() for images in inputs]
    score = psnr(expected, gts, loaded.scale)
    print(f"PyTorch: {score:.4f} dB")
    with tempfile.TemporaryDirectory() as folder:
        for row in args.rows:
            name, run = ROWS[row]
            file = Path(folder, name)
            flags = ["--weights", args.weights, "-o", str(file), "--precision", file.stem]
            if file.exists() or cli.main(["export", *flags]) == 0:
                outputs = run(file, inputs)
                error = max(np.abs(a - b).max() for a, b in zip(outputs, expected, strict=True))
                change = psnr(outputs, gts, loaded.scale) - score
                print(f"{row}: differs by {error:.1e}, {change:+.4f} dB", flush=True)


if __name__ == "__main__":
    main()
