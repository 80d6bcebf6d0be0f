"""Runs a network under other runtimes, each compiled for one shape at its best.

A runtime that reads ONNX gets two forms: the plain network, and what `basicsr export` writes.
"""

import copy
import importlib.util
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor

from lmlt_arch.analysis.bench import COMPILE, ONNXRUNTIME, OPENVINO
from lmlt_arch.analysis.bench.plain import Plain
from lmlt_arch.common.errors import UserError, require
from lmlt_arch.engine.devices import PRECISIONS
from lmlt_arch.engine.geometry import Geometry, any_size
from lmlt_arch.exporting.onnx_export import export_onnx
from lmlt_arch.exporting.tracing import trace_model
from lmlt_arch.families import family_of_class
from lmlt_arch.weights.building import build_network

Runner = Callable[[], Tensor]
Forms = dict[str, Runner]
PLAIN_FORM = "the plain network"
EXPORTED_FORM = "our ONNX export"
_OPENVINO_PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def import_openvino() -> ModuleType:
    # Importing it would report to its maker. Without this package it uses a silent stub.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return require("openvino", "openvino")


def _exported(plain: Plain, images: Tensor) -> dict[str, bytes]:
    """Returns nothing for a network that `export` would only trace, or cannot check."""
    family = family_of_class(type(plain.network))
    if not (family and family.onnx_form and importlib.util.find_spec("onnxruntime")):
        return {}
    size = (images.shape[2], images.shape[3])
    files, _ = export_onnx(copy.deepcopy(plain.network).cpu(), size, "float32")
    return {EXPORTED_FORM: files[".onnx"]}


def _openvino(plain: Plain, images: Tensor, precision: str) -> Forms:
    if not images.is_cpu:
        raise UserError("it does not run on CUDA")
    openvino = import_openvino()
    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # else it may take fewer threads than the others get
        "INFERENCE_PRECISION_HINT": _OPENVINO_PRECISIONS[precision],
    }
    pixels = images.numpy()

    def runner(model: Any) -> Runner:
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        infer = partial(request.infer, pixels, share_inputs=True, share_outputs=True)
        return lambda: torch.from_numpy(infer()[0])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        converted = openvino.convert_model(plain, example_input=images, input=list(images.shape))
    forms = {PLAIN_FORM: runner(converted)}
    for form, content in _exported(plain, images).items():
        forms[form] = runner(core.read_model(content))
    return forms


def _onnxruntime(plain: Plain, images: Tensor, precision: str) -> Forms:
    runtime = require("onnxruntime", "onnx")
    provider = "CPUExecutionProvider" if images.is_cpu else "CUDAExecutionProvider"
    if precision != "float32" or provider not in runtime.get_available_providers():
        raise UserError(f"it has no {precision} on {images.device.type} here")
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # between runs only
    feed = {"input": images.cpu().numpy()}

    def runner(content: bytes) -> Runner:
        session = runtime.InferenceSession(content, settings, [provider])
        return lambda: torch.from_numpy(session.run(None, feed)[0])

    traced = trace_model(Plain(plain.network, exporting=True), images, dynamic=False)
    models = {PLAIN_FORM: traced.SerializeToString()} | _exported(plain, images)
    return {form: runner(content) for form, content in models.items()}


def eager(module: Callable[[Tensor], Tensor], images: Tensor, precision: str) -> Runner:
    cast = torch.autocast(images.device.type, PRECISIONS[precision], precision != "float32")
    return cast(lambda: module(images))


def _compiled(plain: Plain, images: Tensor, precision: str) -> Forms:
    torch.compiler.reset()
    options: dict[str, Any] = {"freezing": True, "triton.cudagraphs": images.is_cuda}
    with torch._inductor.config.patch(freezing=True):  # the tracer reads this too
        run = eager(torch.compile(plain, dynamic=False, options=options), images, precision)
        run()
    return {PLAIN_FORM: run}


PEERS: dict[str, Callable[[Plain, Tensor, str], Forms]] = {
    OPENVINO: _openvino,
    ONNXRUNTIME: _onnxruntime,
    COMPILE: _compiled,
}


def installed() -> list[str]:
    return [name for name in PEERS if name == COMPILE or importlib.util.find_spec(name)]


def swinir_light(scale: int, channels: int) -> torch.nn.Module:
    """Builds the network that the LMLT paper compares its speed with."""
    sizes = {"window_size": 8, "depths": [6] * 4, "embed_dim": 60, "num_heads": [6] * 4}
    sizes |= {"type": "SwinIR", "mlp_ratio": 2, "upsampler": "pixelshuffledirect"}
    network = build_network(sizes | {"upscale": scale, "in_chans": channels})
    return any_size(network.eval().requires_grad_(False), Geometry(channels, scale, multiple=8))
