import copy
import os
import random

import numpy as np
import torch
from helpers import REPOSITORY, answer_key, gap, process, scrambled

from lmlt_arch import LMLT, ESCANet
from lmlt_arch.engine.cpu import native
from lmlt_arch.engine.cpu.training import speed_up_training
from lmlt_arch.engine.tuned import tune

# Fresh memory reads as NaN, so that using it before writing it shows in the output.
SETTINGS = {"ASAN_OPTIONS": "malloc_fill_byte=255:max_malloc_fill_size=1000000000:detect_leaks=0"}


def test_the_kernel_under_the_address_and_behaviour_sanitizers(monkeypatch):
    flags = ["-std=c++17", "-O1", "-march=native", "-pthread", "-Wall", "-Wextra"]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    process("g++", *flags, REPOSITORY / "tests" / "kernel_driver.cpp", "-o", "driver")
    chance, called = random.Random(5), set()

    def call_the_driver(_, entry, output, **fields):
        for name in ("weights", "input", "gradient"):
            fields.get(name, np.empty(0)).tofile(name)
        sizes = (fields.get(name, 0) for name in ("batch", "height", "width", "scale", "blocks"))
        job = (entry, output.size, *sizes, chance.randint(1, 3))
        process("./driver", *job, env=os.environ | SETTINGS)
        output[:] = np.fromfile("output", np.float32).reshape(output.shape)
        called.add(entry)

    monkeypatch.setattr(native.Kernel, "call", call_the_driver)
    for h, w in ((1, 1), (64, 128), (63, 65), (400, 9), (9, 520), (130, 70)):
        for kind in (LMLT, ESCANet):
            network = scrambled(kind(4 * chance.randint(1, 7), 2, scale=chance.randint(1, 3)))
            images = torch.rand(chance.randint(1, 3), 3, h, w)
            reduced = h == 63 and native.chosen().has_bfloat16
            output = tune(network, "bfloat16" if reduced else "float32")(images)
            assert gap(output, answer_key(network, images)) < (0.05 if reduced else 1e-4), (h, w)

    for dim, h, w in ((4, 1, 1), (36, 64, 128), (20, 13, 67)):
        block = LMLT(dim, 1).feats[0]
        layer = block if h == 64 else block.ccm  # which alone takes any size
        features, results = torch.rand(2, dim, h, w, requires_grad=True), []
        for module in (speed_up_training(copy.deepcopy(layer)), layer):
            loss = module(features).square().sum()
            parts = torch.autograd.grad(loss, [features, *module.parameters()])
            results.append(torch.cat([part.flatten() for part in parts]))
        assert gap(*results) < 1e-5 * float(results[1].abs().max()), (h, w)
    assert len(called) == 6
