"""Exports a network to ONNX, and checks the result in ONNX Runtime."""

import copy
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lmlt_arch.common.errors import UserError, cause_of, require
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.families import FAMILIES, family_of_class
from lmlt_arch.weights.fusing import fused

TOLERANCE = 1e-4
TRACED_SIZE = (139, 203)
CHECKED_SHAPES = ((1, 1, 1), (1, 7, 15), (3, 45, 75), (1, 64, 128), (1, 150, 23))  # N, H and W

Shape = tuple[int, int, int]


class Mismatch(UserError):
    pass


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


def to_onnx(module: nn.Module, example: Tensor, dynamic: bool) -> bytes:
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
    return program.model_proto.SerializeToString()


def export_onnx(network: nn.Module, size: tuple[int, int] | None) -> tuple[bytes, str]:
    """Returns the model, for one `size` or for any, and how closely ONNX Runtime agrees."""
    require("onnxruntime", "onnx")
    network = fused(network)
    with torch.no_grad(), _RefuseNewWeights():
        network(torch.rand(1, geometry_of(network).channels, *(size or TRACED_SIZE)))
    if size:
        model, gaps = _export(network, (1, *size), [(1, *size)])
        return model, f"{max(gaps):.1e} at that size"
    limit = ""
    try:
        model, gaps = _export(network, (2, *TRACED_SIZE), CHECKED_SHAPES)
    except Mismatch:
        if family_of_class(type(network)):
            raise
        # Swin's `window_reverse`, which many networks copy, fixes the batch at the traced one.
        single = [(1, h, w) for _, h, w in CHECKED_SHAPES]
        model, gaps = _export(network, (1, *TRACED_SIZE), single)
        limit = ", for one image at a time"
    return model, f"{max(gaps):.1e} at {len(gaps)} other sizes{limit}"


def _export(
    network: nn.Module, traced: Shape, checked: Sequence[Shape]
) -> tuple[bytes, list[float]]:
    copied, dynamic = copy.deepcopy(network), traced not in checked
    replacements = {kind: other for f in FAMILIES for kind, other in f.export_replacements.items()}
    for module in copied.modules():
        module.__class__ = replacements.get(type(module), type(module))
    example = torch.zeros(traced[0], geometry_of(network).channels, *traced[1:])
    try:
        model = to_onnx(copied, example, dynamic=dynamic)
        return model, verify_onnx(network, model, checked)
    except (UserError, OSError):
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        advice = "A newer torch, or --size," if dynamic else "A newer torch"
        raise Mismatch(
            f"The export failed with torch {torch.__version__}: {cause_of(error)}\n"
            f"Nothing was written. {advice} may succeed."
        ) from None


def verify_onnx(network: nn.Module, model: bytes, shapes: Sequence[Shape]) -> list[float]:
    runtime = require("onnxruntime", "onnx")
    session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    generator, c, gaps = torch.Generator().manual_seed(0), geometry_of(network).channels, []
    for n, h, w in shapes:
        # Smooth with some grain, like a photo. Pure noise drives trained weights far out of range.
        smooth = F.interpolate(
            torch.rand(n, c, h // 4 + 1, w // 4 + 1, generator=generator), (h, w), mode="bilinear"
        )
        images = 0.9 * smooth + 0.1 * torch.rand(n, c, h, w, generator=generator)
        try:
            ours = network(images)
        except RuntimeError:
            if min(h, w) < 8:  # many networks cannot pad so small an image
                continue
            raise
        theirs = torch.from_numpy(session.run(None, {"input": images.numpy()})[0])
        gap = float((theirs - ours).abs().max()) if theirs.shape == ours.shape else float("inf")
        if not gap <= TOLERANCE:
            raise Mismatch(
                f"ONNX Runtime differs by {gap:.2g} at {w}x{h}, past {TOLERANCE:g}. "
                "Nothing was written."
            )
        gaps.append(gap)
    return gaps
