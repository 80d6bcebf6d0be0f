"""Exports a network to ncnn through pnnx, and checks the result in ncnn."""

import re
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lmlt_arch.common.errors import UserError, require
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.exporting.checking import (
    SINGLE_IMAGES,
    TRACED_SIZE,
    Export,
    Mismatch,
    as_mismatch,
    check,
)
from lmlt_arch.exporting.tracing import traceable
from lmlt_arch.families import FAMILIES, family_of, family_of_class
from lmlt_arch.weights.fusing import fused

_RUNNER = Path(__file__).with_name("ncnn_runner.py")
_ADVICE = "An export to ONNX may succeed."
# As pnnx names them.
_PARAM = "model.ncnn.param"
_BIN = "model.ncnn.bin"
# pnnx writes some reshapes with a batch axis of 1. An ncnn from before October 2026 would take that
# for another axis, and return a wrong image without an error.
_BATCH_AXIS = re.compile(r'12=0 13=0 (6="[^"]*),1"')


def export_ncnn(network: nn.Module, precision: str) -> Export:
    """`precision` is that of the stored weights. ncnn's options decide that of its arithmetic."""
    family = family_of(network)
    if family and family.ncnn_unsupported_reason:
        raise UserError(
            f"{family.name} cannot be exported to ncnn, since {family.ncnn_unsupported_reason}. "
            "Export it to ONNX."
        )
    pnnx = require("pnnx", "ncnn").EXEC_PATH
    require("ncnn", "ncnn")
    channels = geometry_of(network).channels
    network = fused(network)
    # pnnx keeps open whatever differs between two sizes, and takes all else for a constant.
    # LMLT pads a side of 1 by a rule of its own, so it needs 1x1. Other networks may fail there.
    h, w = TRACED_SIZE
    h2, w2 = (1, 1) if family_of_class(type(network)) else (64, 128)
    shapes = f"inputshape=[1,{channels},{h},{w}]", f"inputshape2=[1,{channels},{h2},{w2}]"

    with tempfile.TemporaryDirectory() as name, as_mismatch(_ADVICE):
        folder = Path(name)
        _trace(network, torch.rand(1, channels, h, w), folder / "model.pt")
        _call("pnnx", folder, pnnx, "model.pt", *shapes, f"fp16={precision == 'float16':d}")
        param = _BATCH_AXIS.sub(r'\1"', (folder / _PARAM).read_text()).encode()
        (folder / _PARAM).write_bytes(param)
        report = check(network, "ncnn", partial(_run, folder), SINGLE_IMAGES, precision)
        return Export({".bin": (folder / _BIN).read_bytes(), ".param": param}, report)


def _trace(network: nn.Module, example: Tensor, path: Path) -> None:
    copied = traceable(network, example, (family.ncnn_replacements for family in FAMILIES))
    with warnings.catch_warnings(), torch.no_grad(), path.open("wb") as file:
        warnings.simplefilter("ignore")  # the check shows whether the trace holds at other sizes
        torch.jit.save(torch.jit.trace(copied, example, check_trace=False), file)


def _run(folder: Path, images: Tensor) -> Tensor:
    np.save(folder / "input.npy", images[0].numpy())
    _call("ncnn", folder, sys.executable, str(_RUNNER), _PARAM, "input.npy", "output.npy")
    return torch.from_numpy(np.load(folder / "output.npy"))[None]


def _call(program: str, folder: Path, *command: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = "".join(f"\n  {line}" for line in done.stderr.splitlines()[-3:])
        raise Mismatch(
            f"{program} failed on this network, with status {done.returncode}.{said}\n"
            f"Nothing was written. {_ADVICE}"
        )
