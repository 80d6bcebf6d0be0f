"""Compiles the kernels for GPUs that are not here, from the arguments of real launches.

Usage: python triton_builds.py CAPABILITY:WHAT:DTYPE...

WHAT is a size such as LMLT_Large_x4, for inference, or the channels of one level of attention, for
training. It prints a JSON line for each build.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from lmlt_arch import LMLT, ESCANet
from lmlt_arch.archs.lmlt_arch import Variant
from lmlt_arch.engine.gpu import escanet, lmlt, operators
from lmlt_arch.engine.gpu.attention import TritonAttention
from lmlt_arch.recipes.table import RECIPES

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


class AbsentGpu:
    capability = 0

    def get_current_device(self):
        return self.capability  # each has its own cache of builds

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def build_only(function, *arguments, run=JITFunction.run, **settings):
    start = time.monotonic()
    built = run(function, *arguments, **settings | {"warmup": True})
    if built.hash in seen:
        return
    seen.add(built.hash)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(built.asm["cubin"])
        cubin.flush()
        command = [CUOBJDUMP, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    record = {
        "case": case,
        "kernel": built.name,
        "target": re.search(r"\.target (sm_\d+)", built.asm["ptx"])[1],
        "matrix_instructions": "mma" in built.asm["ptx"],
        "wide_async_loads": bool(re.search(r"cp\.async\.cg.*, (16|0x10)", built.asm["ptx"])),
        "shared_bytes": built.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]),
        "seconds": round(time.monotonic() - start, 1),
    }
    print(json.dumps(record), flush=True)


def train(channels, dtype):
    x = torch.rand(2, 64, 64, 4 * channels).permute(0, 3, 1, 2)[:, :channels]
    weights = TritonAttention(channels, Variant(), 0, 0)._weights(channels)
    output = operators.window_attention(x, weights, dtype)
    output.backward(torch.zeros_like(output))


@torch.no_grad()
def infer(size, dtype):
    """On several shapes and in strips, none of which may need a build of its own."""
    options = dict(RECIPES[size].network_g)
    if options.pop("type") == "LMLT":
        fused = lmlt.Fused(LMLT(**options), dtype, max_pixels=3 * 64 * 64)
    else:
        fused = escanet.Fused(ESCANet(**options), dtype)
    for shape in ((1, 3, 1, 1), (2, 3, 64, 16), (1, 3, 131, 77)):
        list(fused(torch.rand(shape)))


gpu = AbsentGpu()
seen = set()
JITFunction.run = build_only
triton.runtime.driver.set_active(gpu)
for case in sys.argv[1:]:
    capability, what, precision = case.split(":")
    gpu.capability = int(capability)
    dtype = getattr(torch, precision)
    train(int(what), dtype) if what.isdigit() else infer(what, dtype)
