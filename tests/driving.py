"""Calling the kernel through kernel_driver.cpp, and holding it to the plain networks."""

import copy
import subprocess

import numpy as np
import torch
from helpers import answer_key, fast, gap, photo, scrambled, with_cpu_kernels

from lmlt_arch import LMLT, ESCANet
from lmlt_arch.upscaling.pixels import as_batch, upscale_pixels


def drive(command, environment, entry, threads, team, ending, **fields):
    """If it succeeds, its result is in the array `output` or `canvas`."""
    for name in ("weights", "input", "gradient"):
        fields.get(name, np.empty(0)).tofile(name)
    result = fields["canvas" if "canvas" in fields else "output"]
    form = (result.shape[-1], result.itemsize) if "canvas" in fields else (0, 0)
    sizes = (fields.get(name, 0) for name in ("batch", "height", "width", "scale", "blocks"))
    words = map(str, (entry, result.size, *sizes, threads, team, ending, *form))
    done = subprocess.run([*command, *words], env=environment, capture_output=True, text=True)
    if done.returncode == 0:
        result[:] = np.fromfile("output", result.dtype).reshape(result.shape)
    return done


def hold_to_the_plain_networks(chance, has_bfloat16=False):
    """Reaches every entry."""
    for h, w in ((130, 70), (1, 1), (64, 128), (63, 65), (400, 9), (9, 520)):
        for kind in (LMLT, ESCANet):
            network = scrambled(kind(4 * chance.randint(1, 7), 2, scale=chance.randint(1, 3)))
            images = torch.rand(chance.randint(1, 3), 3, h, w)
            reduced = h == 63 and has_bfloat16
            output = fast(network, "bfloat16" if reduced else "float32")(images)
            assert gap(output, answer_key(network, images)) < (0.05 if reduced else 1e-4), (h, w)

    for dim, h, w in ((36, 64, 128), (4, 1, 1), (20, 13, 67)):
        block = LMLT(dim, 1).feats[0]
        layer = block if h == 64 else block.ccm  # which alone takes any size
        features = torch.rand(2, dim, h, w, requires_grad=True)
        results = []
        for module in (with_cpu_kernels(copy.deepcopy(layer)), layer):
            loss = module(features).square().sum()
            parts = torch.autograd.grad(loss, [features, *module.parameters()])
            results.append(torch.cat([part.flatten() for part in parts]))
        assert gap(*results) < 1e-5 * float(results[1].abs().max()), (h, w)

    for kind, channels, dtype in ((LMLT, 3, np.uint8), (ESCANet, 1, np.uint16)):
        network = scrambled(kind(8, 1, scale=3))
        white = np.iinfo(dtype).max
        pixels = np.atleast_3d(photo(21, 70, channels)).astype(dtype) * dtype(white // 255)
        planes = answer_key(network, as_batch(pixels))[0]
        expected = (planes if channels == 3 else planes.mean(0, keepdim=True)).clamp(0, 1)
        result = upscale_pixels(fast(network), pixels) / white
        assert gap(result, expected.permute(1, 2, 0)) < 0.5 / white + 1e-4
