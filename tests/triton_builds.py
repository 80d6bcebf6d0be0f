"""Compiles the kernels for cards that are not here, from the arguments of real launches.

Usage: python triton_builds.py CAPABILITY:CHANNELS:DTYPE...   It prints a JSON line for each build.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from lmlt_arch.archs.lmlt_arch import Variant
from lmlt_arch.engine.gpu import operators
from lmlt_arch.engine.gpu.attention import TritonAttention


class AbsentCard:
    capability = 0

    def get_current_device(self):
        return self.capability  # each has its own cache of builds

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def build_only(function, *arguments, run=JITFunction.run, **settings):
    built = run(function, *arguments, **settings | {"warmup": True})
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(built.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    record = {
        "case": case,
        "kernel": built.name,
        "target": re.search(r"\.target (sm_\d+)", built.asm["ptx"])[1],
        "matrix_instructions": "mma" in built.asm["ptx"],
        "shared_bytes": built.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]),
    }
    print(json.dumps(record), flush=True)


card, JITFunction.run = AbsentCard(), build_only
triton.runtime.driver.set_active(card)
for case in sys.argv[1:]:
    capability, channels, dtype = case.split(":")
    card.capability, c = int(capability), int(channels)
    x = torch.rand(2, 64, 64, 4 * c).permute(0, 3, 1, 2)[:, :c]
    weights = TritonAttention(c, Variant(), 0, 0)._weights(c)
    output = operators.window_attention(x, weights, getattr(torch, dtype))
    output.backward(torch.zeros_like(output))
