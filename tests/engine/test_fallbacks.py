"""Inference that meets NaN, or runs out of memory, still ends in a right result or in none."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from forked import Forked
from helpers import (
    UPSCALER,
    answer_key,
    checkpoint,
    fast,
    gap,
    only_on_linux,
    photo,
    pixels_of,
    python,
    save_image,
    scores_of,
    scoring_file,
    scrambled,
    train_file,
    upscaler,
)
from torch.nn import functional as F

from lmlt_arch import LMLT, ESCANet, load
from lmlt_arch import upscale as upscale_array
from lmlt_arch.engine import backend, pytorch_backends
from lmlt_arch.engine.canvas import Canvas, NotFinite
from lmlt_arch.engine.cpu.inference import FusedKernel
from lmlt_arch.engine.memory import LiveTensors
from lmlt_arch.engine.pytorch_backends import Strips
from lmlt_arch.engine.structure import examine

WIDTH = 128  # of the images here. The back ends are checked on narrower ones


@pytest.fixture
def in_strips(monkeypatch):
    """Sends the CPU down the path of a GPU without Triton, with real float16 convolutions."""

    def arithmetic(device, precision):
        return torch.autocast(device.type, torch.float16, enabled=precision == "float16")

    monkeypatch.setenv("LMLT_ARCH_KERNEL", "off")
    monkeypatch.setattr(backend.Backend, "precision", property(lambda self: self.wanted))
    for module in (backend, pytorch_backends):
        monkeypatch.setattr(module, "arithmetic", arithmetic)


def spoil_convolutions(monkeypatch, spoil):
    convolve = F.conv2d
    monkeypatch.setattr(F, "conv2d", lambda *given, **named: spoil(convolve(*given, **named)))


@pytest.mark.parametrize("from_width", [0, WIDTH], ids=["in the check", "only on the image"])
@pytest.mark.parametrize("form", ["array", "ensemble", "tensor"])
def test_nan_in_float16_leads_to_float32_in_strips(
    form, from_width, in_strips, warnings_logged, monkeypatch
):
    def result(model):
        if form == "tensor":
            return model(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
        return upscale_array(pixels, model, ensemble=form == "ensemble")

    def spoil(output):
        is_hit = output.dtype == torch.float16 and output.shape[-1] >= from_width
        return output * torch.nan if is_hit else output

    pixels = photo(40, WIDTH)
    weights = checkpoint(upscaler())
    expected = result(load(weights, precision="float32"))
    spoil_convolutions(monkeypatch, spoil)
    model = load(weights, precision="float16")
    assert gap(result(model), expected) == gap(result(model), expected) == 0
    assert "in strips on cpu, in float32" in model.describe()
    (warning,) = warnings_logged
    assert "Using float32, not float16" in warning and "not finite" in warning


def test_nan_in_the_input_is_not_held_against_float16(in_strips, warnings_logged):
    model = fast(upscaler(), "float16")
    assert model(torch.full((1, 3, 9, 9), torch.nan)).isnan().all()
    assert "in float16" in model.describe() and not warnings_logged


@pytest.mark.parametrize("kernel", ["auto", "off"])
def test_a_result_that_is_not_finite_is_not_written(kernel, data, basicsr, monkeypatch):
    if kernel == "off":
        monkeypatch.setenv("LMLT_ARCH_KERNEL", "off")
    network = upscaler()
    network.to_img[0].weight.fill_(5e37)  # finite, since other weights are refused when they load
    weights = checkpoint(network)
    save_image(photo(20, 20), "in.png")
    text = basicsr.refuses("upscale", "in.png", "-o", "out.png", "--weights", weights)
    assert "in.png. The network's result is not finite" in text and not Path("out.png").exists()
    file = scoring_file(data, weights, network_g=UPSCALER, val__save_img=True)
    assert re.search("result for .*png is not finite", basicsr.refuses("test", "-opt", file))
    assert not [*Path("results").rglob("*.png"), *Path("results").rglob("scores.json")]


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_the_cpu_kernel_does_not_round_nan_into_an_image(kind, dtype):
    chance = random.Random(0)
    kernel = FusedKernel(examine(scrambled(kind(8, 1, scale=2))), "float32")
    for _ in range(6):
        height = chance.randint(1, 90)
        width = chance.randint(1, 150)
        images = torch.rand(1, 3, height, width)
        canvas = Canvas(np.empty((2 * height, 2 * width, chance.randint(1, 4)), dtype))
        kernel.write_into(images, canvas)
        images[0, 1, chance.randrange(height), chance.randrange(width)] = torch.nan
        with pytest.raises(NotFinite):
            kernel.write_into(images, canvas)


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_a_full_device_gets_smaller_strips(kind, device, warnings_logged, monkeypatch):
    def spoil(output):
        if output[:, 0].numel() > 96 * WIDTH:
            raise torch.OutOfMemoryError
        return output

    monkeypatch.setenv("LMLT_ARCH_KERNEL", "off")
    monkeypatch.setattr(pytorch_backends, "CPU_PIXELS", 1 << 20)
    network = scrambled(kind(8, 1))
    images = torch.rand(2, 3, 300, WIDTH)
    expected = answer_key(network, images)
    model = fast(network.to(device))
    spoil_convolutions(monkeypatch, spoil)
    for _ in range(2):
        assert gap(model(images.to(device)).cpu(), expected) < 1e-4
    (warning,) = warnings_logged
    assert "smaller strips" in warning


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "HIP error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "MPS backend out of memory (MPS allocated: 8.91 GB)",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_a_full_gpu_is_named_whichever_library_reports_it(message, basicsr, monkeypatch):
    def spoil(_):
        raise RuntimeError(message)

    weights = checkpoint(upscaler())
    spoil_convolutions(monkeypatch, spoil)
    assert "The GPU ran out of memory" in basicsr.refuses("profile", "--weights", weights)


def test_an_image_that_cannot_fit_does_not_slow_the_next(in_strips, monkeypatch):
    def spoil(output):
        if output.shape[-1] > WIDTH:
            raise torch.OutOfMemoryError
        return output

    model = fast(upscaler())
    spoil_convolutions(monkeypatch, spoil)
    with pytest.raises(torch.OutOfMemoryError):
        model(torch.rand(1, 3, 100, 2 * WIDTH))
    assert model.forward.examined.max_pixels == backend.MAX_GPU_PIXELS


# A full GPU refuses only tensors, but this limit also covers the stacks of threads.
LIKE_A_SMALL_GPU = """
import ctypes
import helpers
import torch
from lmlt_arch.engine import pytorch_backends

pytorch_backends.CPU_PIXELS = 1 << 20
# Unless this is set, glibc keeps freed tensors in its heap, where they count against the limit.
M_MMAP_THRESHOLD = -3
ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)
# oneDNN generates code for each new shape, and names no cause if it gets no memory for that.
torch.backends.mkldnn.enabled = False
helpers.limit_memory(300e6)
"""


@only_on_linux("Only Linux enforces this limit")
@pytest.mark.slow
def test_upscale_finishes_under_a_real_limit(basicsr):
    weights = checkpoint(scrambled(LMLT(36, 1, scale=2)))
    command = ["upscale", save_image(photo(1000, 500), "in.png"), "--weights", weights]
    tight = [*command, "-o", "tight.png"]
    with Forked(*tight, prelude=LIKE_A_SMALL_GPU, LMLT_ARCH_KERNEL="off") as run:
        assert "smaller strips" in run.finish() and run.returncode == 0, run.text
    basicsr(*command, "-o", "roomy.png")
    assert gap(np.array(pixels_of("tight.png")), np.array(pixels_of("roomy.png"))) <= 1


def test_the_strips_stay_within_the_memory_that_they_are_sized_for():
    chance = random.Random(0)
    for kind in (LMLT, ESCANet) * 2:
        network = kind(8 * chance.randint(2, 4), chance.randint(1, 4), scale=chance.randint(2, 4))
        found = examine(network.eval())
        strips = Strips(found, "float32", max_pixels=2 * 64 * 64 * chance.randint(1, 2))
        images = torch.rand(1, 3, 900, 64)
        sizes = []
        with torch.no_grad(), LiveTensors(sizes.append):
            for _ in strips.strips(images):
                pass
        assert max(sizes) < strips.strip_pixels * pytorch_backends.bytes_per_pixel(found)


@pytest.mark.slow
def test_a_private_name_that_torch_drops_costs_only_speed(data, weights):
    script = """
import sys, torch, torch._dynamo
del torch.overrides._get_current_function_mode_stack, torch._subclasses.FakeTensorMode
import lmlt_arch
from lmlt_arch.cli import main
model = lmlt_arch.load(sys.argv[1])
print(model.describe())
torch.save(model(torch.load("images.pth")), "result.pth")
sys.exit(main(["train", "-opt", sys.argv[2]]) or main(["test", "-opt", sys.argv[2]]))
"""
    images = torch.rand(1, 3, 20, 30)
    torch.save(images, "images.pth")
    text = python(script, weights, train_file(data))
    assert "this version of torch has no torch.overrides._get_current_function_mode_stack" in text
    assert gap(torch.load("result.pth"), load(weights)(images)) < 1e-5
    assert scores_of()["multiply_adds"] > 0
