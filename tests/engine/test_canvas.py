"""Back ends that round into the stored type as they go, against rounding their whole output."""

import random
import tracemalloc

import numpy as np
import pytest
import torch
from engine.test_kernel_guards import request
from helpers import fast, photo, scrambled, upscaler

from lmlt_arch import LMLT, ESCANet
from lmlt_arch.engine.cpu import native
from lmlt_arch.upscaling.pixels import as_batch, upscale_pixels


@pytest.mark.parametrize("build", ["off", *native.runnable()])
def test_writing_into_a_canvas_gives_the_rounded_output(build, monkeypatch):
    monkeypatch.setenv("LMLT_ARCH_KERNEL", build)
    chance = random.Random(build)
    for case in range(16):
        kind = (LMLT, ESCANet)[case % 2]
        dtype = (np.uint8, np.uint16)[case // 2 % 2]
        model = fast(scrambled(kind(8, 1, scale=chance.randint(1, 4))))
        white = np.iinfo(dtype).max
        shape = (chance.randint(1, 150), chance.randint(1, 150), 1 + case // 4)
        pixels = np.random.default_rng(case).integers(1, white, shape, dtype)
        colours = 1 if shape[2] < 3 else 3
        pixels[..., colours:] |= white // 2 + 1  # faint alpha would hide its colours
        planes = model(as_batch(pixels[..., :colours]).contiguous())[0]
        planes = planes.mean(0, keepdim=True) if colours == 1 else planes
        expected = (planes.clamp(0, 1) * white).round().permute(1, 2, 0).numpy()
        result = upscale_pixels(model, pixels)
        assert result.dtype == dtype and np.array_equal(result[..., :colours], expected), case


def test_an_edited_network_is_written_as_it_computes():
    model = fast(upscaler())
    model.to_img.register_forward_hook(lambda *call: torch.full_like(call[2], 0.2))
    assert (upscale_pixels(model, photo(9, 9)) == 51).all()


def test_the_kernel_holds_no_floats_of_the_output():
    model = fast(upscaler(4))
    pixels = photo(256, 256)
    upscale_pixels(model, pixels[:8, :8])
    tracemalloc.start()
    size = upscale_pixels(model, pixels).nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size < peak < 2 * size


@pytest.mark.parametrize(
    ("kind", "build"), [(LMLT, "off"), (LMLT, "generic"), (ESCANet, "generic")]
)
@pytest.mark.slow
def test_progress_is_told_inside_one_image(kind, build, monkeypatch):
    monkeypatch.setenv("LMLT_ARCH_KERNEL", build)
    told = []
    upscale_pixels(fast(scrambled(kind(36, 6, scale=1))), photo(768, 400), progress=told.append)
    assert told == sorted(told) and told[-1] <= 1 and any(0 < share < 1 for share in told)


def test_a_canvas_of_the_wrong_size_is_refused():
    entry, fields = request(LMLT(8, 1, scale=2))
    del fields["output"]
    for shape in ((18, 139, 3), (19, 140, 3), (18, 140, 5)):
        with pytest.raises(RuntimeError, match="wrong length"):
            native.chosen().call(entry, canvas=np.zeros(shape, np.uint8), **fields)
