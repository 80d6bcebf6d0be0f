"""Writing a network for other runtimes."""

import copy
import logging
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.common.errors import UserError, first_line, require
from lmlt_arch.common.files import atomic, write_atomically
from lmlt_arch.families import family_of

TOLERANCE = 1e-4
TRACED_SHAPE = (2, 3, 139, 203)
CHECKED_SHAPES = ((1, 3, 1, 1), (1, 3, 7, 15), (3, 3, 45, 75), (1, 3, 64, 128), (1, 3, 150, 23))


def to_onnx(module: nn.Module, example: Tensor, path: Path, dynamic: bool) -> None:
    require("onnxscript", "onnx")
    sizes = {0: "batch", 2: "height", 3: "width"}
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
    program.save(path, external_data=False)


def export_onnx(network: nn.Module, path: Path) -> float:
    """Writes the file only if ONNX Runtime agrees with the network. Returns the largest gap."""
    require("onnxruntime", "onnx")
    twin, family = copy.deepcopy(network), family_of(network)
    stand_ins = family.export_stand_ins if family else {}
    for module in twin.modules():
        module.__class__ = stand_ins.get(type(module), type(module))
    with atomic(path) as draft:
        try:
            to_onnx(twin, torch.zeros(TRACED_SHAPE), draft, dynamic=True)
            return verify_onnx(network, draft)
        except (UserError, OSError):
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise UserError(
                f"The export failed with torch {torch.__version__}: {first_line(error)}\n"
                "Nothing was written. A newer torch may succeed."
            ) from None


def verify_onnx(network: nn.Module, path: Path) -> float:
    runtime = require("onnxruntime", "onnx")
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    generator, largest = torch.Generator().manual_seed(0), 0.0
    for n, c, h, w in CHECKED_SHAPES:
        # Smooth with some grain, like a photo. Pure noise drives trained weights far out of range.
        smooth = F.interpolate(
            torch.rand(n, c, h // 4 + 1, w // 4 + 1, generator=generator), (h, w), mode="bilinear"
        )
        images = 0.9 * smooth + 0.1 * torch.rand(n, c, h, w, generator=generator)
        theirs, ours = (
            torch.from_numpy(session.run(None, {"input": images.numpy()})[0]),
            network(images),
        )
        gap = float((theirs - ours).abs().max()) if theirs.shape == ours.shape else float("inf")
        if not gap <= TOLERANCE:
            raise UserError(
                f"ONNX Runtime differs by {gap:.2g} at {w}x{h}, past {TOLERANCE:g}. "
                "Nothing was written."
            )
        largest = max(largest, gap)
    return largest


def export_safetensors(network: nn.Module, path: Path) -> None:
    write_atomically(path, safetensors.torch.save(network.state_dict()))
