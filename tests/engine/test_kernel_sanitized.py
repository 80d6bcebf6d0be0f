import os
import random
import subprocess
from pathlib import Path

import driving
import numpy as np
import pytest
from engine.test_kernel_guards import long_request
from helpers import REPOSITORY, process

from lmlt_arch import LMLT, ESCANet
from lmlt_arch.engine.cpu import native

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


def drive(*words, **fields):
    # Older sanitizers fail to start where addresses are randomised more widely than they expect.
    fixed = ["setarch", "-R"] if subprocess.call(["setarch", "-R", "true"]) == 0 else []
    return driving.drive([*fixed, "./driver"], os.environ | SETTINGS, *words, **fields)


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_kernel_under_the_sanitizers(sanitizers, monkeypatch):
    build_driver(sanitizers)
    chance = random.Random(5)
    called = set()

    def call_the_driver(_, entry, **fields):
        threads = chance.randint(2, 4) if sanitizers == "thread" else chance.randint(1, 3)
        for team in ["openmp"] if (entry, "own") in called else ["own", "openmp"]:
            done = drive(entry, threads, team, "go", **fields)
            assert done.returncode == 0, done.stderr[:3000]
            called.add((entry, team))

    monkeypatch.setattr(native.Kernel, "call", call_the_driver)
    driving.hold_to_the_plain_networks(chance, native.chosen().has_bfloat16)
    assert len(called) == 12

    for kind in (LMLT, ESCANet):
        entry, fields = long_request(kind, batch=20)
        done = drive(entry, 3, "openmp", "stop", **fields)
        assert done.returncode == INTERRUPTED, done.stderr[:3000]
    if sanitizers == "thread":
        race = drive("race", 4, "openmp", "go", output=np.empty(1, np.float32), batch=1, width=1)
        assert "data race" in race.stderr
