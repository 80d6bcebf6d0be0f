import copy
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, answer_key, gap, process, scrambled
from test_kernel_guards import long_request

from lmlt_arch import LMLT, ESCANet
from lmlt_arch.engine.cpu import native
from lmlt_arch.engine.cpu.training import speed_up_training
from lmlt_arch.engine.tuned import tune

SETTINGS = {
    # Fresh memory reads as NaN, so that using it before writing it shows in the output.
    "ASAN_OPTIONS": "malloc_fill_byte=255:max_malloc_fill_size=1000000000:detect_leaks=0",
    "TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0",
}
INTERRUPTED = 4


def build_driver(sanitizers):
    """Against the OpenMP library that torch has loaded, whose threads the kernel really runs on."""
    assert native._openmp().value
    mapped = Path("/proc/self/maps").read_text().split()
    openmp = Path(next(path for path in mapped if "libgomp" in path))
    flags = ["-std=c++17", "-O1", "-march=native", "-pthread", "-Wall", "-Wextra"]
    flags += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-DKERNEL_VERSION=1"]
    source = REPOSITORY / "tests" / "kernel_driver.cpp"
    process("g++", *flags, source, openmp, f"-Wl,-rpath,{openmp.parent}", "-o", "driver")


def drive(entry, threads, team, ending, output, **fields):
    for name in ("weights", "input", "gradient"):
        fields.get(name, np.empty(0)).tofile(name)
    sizes = (fields.get(name, 0) for name in ("batch", "height", "width", "scale", "blocks"))
    words = map(str, (entry, output.size, *sizes, threads, team, ending))
    # Older sanitizers fail to start where addresses are randomised more widely than they expect.
    fixed = ["setarch", "-R"] * (subprocess.call(["setarch", "-R", "true"]) == 0)
    return subprocess.run(
        [*fixed, "./driver", *words], env=os.environ | SETTINGS, capture_output=True, text=True
    )


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_kernel_under_the_sanitizers(sanitizers, monkeypatch):
    build_driver(sanitizers)
    chance, called = random.Random(5), set()

    def call_the_driver(_, entry, output, **fields):
        threads = chance.randint(2, 4) if sanitizers == "thread" else chance.randint(1, 3)
        for team in ["openmp"] if (entry, "own") in called else ["own", "openmp"]:
            done = drive(entry, threads, team, "go", output, **fields)
            assert done.returncode == 0, done.stderr[:3000]
            called.add((entry, team))
        output[:] = np.fromfile("output", np.float32).reshape(output.shape)

    monkeypatch.setattr(native.Kernel, "call", call_the_driver)
    for h, w in ((130, 70), (1, 1), (64, 128), (63, 65), (400, 9), (9, 520)):
        for kind in (LMLT, ESCANet):
            network = scrambled(kind(4 * chance.randint(1, 7), 2, scale=chance.randint(1, 3)))
            images = torch.rand(chance.randint(1, 3), 3, h, w)
            reduced = h == 63 and native.chosen().has_bfloat16
            output = tune(network, "bfloat16" if reduced else "float32")(images)
            assert gap(output, answer_key(network, images)) < (0.05 if reduced else 1e-4), (h, w)

    for dim, h, w in ((36, 64, 128), (4, 1, 1), (20, 13, 67)):
        block = LMLT(dim, 1).feats[0]
        layer = block if h == 64 else block.ccm  # which alone takes any size
        features, results = torch.rand(2, dim, h, w, requires_grad=True), []
        for module in (speed_up_training(copy.deepcopy(layer)), layer):
            loss = module(features).square().sum()
            parts = torch.autograd.grad(loss, [features, *module.parameters()])
            results.append(torch.cat([part.flatten() for part in parts]))
        assert gap(*results) < 1e-5 * float(results[1].abs().max()), (h, w)
    assert len(called) == 12

    for kind in (LMLT, ESCANet):
        entry, fields = long_request(kind, batch=20)
        done = drive(entry, 3, "openmp", "stop", **fields)
        assert done.returncode == INTERRUPTED, done.stderr[:3000]
    if sanitizers == "thread":
        race = drive("race", 4, "openmp", "go", np.empty(1), batch=1, width=1)
        assert "data race" in race.stderr
