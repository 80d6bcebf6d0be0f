"""Any network on any size: exact tiles, blended ones, and scores that never change."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import (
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
)
from spandrel.architectures.Compact import Compact
from spandrel.architectures.ESRGAN import ESRGAN
from spandrel.architectures.SPAN import SPAN
from spandrel.architectures.SwinIR import SwinIR
from torch import nn
from torch.nn import functional as F

import lmlt_arch
from lmlt_arch import LMLT, ESCANet
from lmlt_arch.engine import backend, footprint, tiling
from lmlt_arch.engine.pytorch_backends import WholeImage
from lmlt_arch.engine.reach import Reach, measure_reach
from lmlt_arch.engine.tiles import Tiles
from lmlt_arch.engine.tiling import Measurements, Tiler, measurements_of
from lmlt_arch.upscaling.pixels import upscale_pixels

LIKE = torch.empty(1, 3, 0, 0)


class Network(nn.Module):
    """Each of its 3x3 convolutions looks one pixel further. It notes the sizes that it gets."""

    def __init__(self, layers=3, middle=lambda x: x):
        super().__init__()
        convolutions = [nn.Conv2d(3, 3, 3, padding=1) for _ in range(layers - 1)]
        self.body = nn.Sequential(*convolutions, nn.Conv2d(3, 12, 3, padding=1))
        self.middle = middle
        self.sizes = []
        self.eval().requires_grad_(False)

    def forward(self, x):
        self.sizes.append(x.shape[2] * x.shape[3])
        return F.pixel_shuffle(self.body(self.middle(x)), 2) + 0.5


def in_windows(side):
    def add_window_means(x):
        means = F.avg_pool2d(x, side, ceil_mode=True)
        return x + F.interpolate(means, scale_factor=side)[..., : x.shape[2], : x.shape[3]]

    return add_window_means


def with_the_mean(x):
    return x * x.mean((2, 3), keepdim=True)


def with_a_stretched_grid(x):
    return F.interpolate(F.max_pool2d(x, 7, 3), x.shape[2:], mode="bilinear")


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "SMALL_PIXELS", 32**2)
    monkeypatch.setattr(tiling, "MIN_TILE_PIXELS", 32**2)
    monkeypatch.setattr(tiling, "CPU_TILE_PIXELS", 64**2)
    monkeypatch.setattr(tiling, "MAX_GPU_PIXELS", 128**2)


def free_memory(monkeypatch, size):
    monkeypatch.setattr(footprint, "free_bytes", lambda _: size)


@pytest.mark.parametrize("layers", [1, 2, 4])
def test_the_reach_of_convolutions_is_their_number(layers):
    assert measure_reach(Network(layers), 1, LIKE) == Reach(layers, 8)


@pytest.mark.parametrize(("side", "grid", "period"), [(32, 1, 64), (12, 1, 192), (7, 7, 56)])
def test_windows_decide_where_a_cut_may_lie(side, grid, period):
    assert measure_reach(Network(1, in_windows(side)), grid, LIKE) == Reach(1, period)


def test_a_reach_along_one_axis_counts():
    tall = Network(1, lambda x: F.avg_pool2d(x, (41, 1), 1, (20, 0)))
    assert measure_reach(tall, 1, LIKE).pixels == 21


@pytest.mark.parametrize("middle", [with_the_mean, with_a_stretched_grid, torch.rand_like])
def test_what_depends_on_the_whole_image_has_no_reach(middle):
    assert measure_reach(Network(1, middle), 1, LIKE) is None


def test_tiles_of_any_layout_join_into_the_whole_image():
    rng = random.Random(0)
    network = Network(2, in_windows(4))
    for _ in range(60):
        period = rng.choice([4, 8, 16])
        overlap = period * rng.randint(16 // period, 4)
        side = rng.randint(2 * overlap, 3 * overlap)
        tiles = Tiles(side, overlap, rng.randint(2, 6), period, are_exact=rng.random() < 0.5)
        images = torch.rand(rng.randint(1, 2), 3, rng.randint(1, 200), rng.randint(1, 200))
        strips = tiles.strips(lambda x, *_: network(x), images, 2)
        joined = torch.cat([strip.clone() for strip in strips], dim=2)
        assert gap(joined, network(images)) < 1e-5
        assert all(span.stop - span.start <= side for span in tiles.spans(images.shape[3]))


REAL = {
    "Compact": lambda: Compact(num_feat=8, num_conv=4, upscale=2),
    "SPAN": lambda: SPAN(num_in_ch=3, num_out_ch=3, feature_channels=8, upscale=2, norm=False),
    "RRDBNet": lambda: ESRGAN(num_filters=8, num_blocks=1, scale=2),
    "SwinIR": lambda: SwinIR(
        embed_dim=8, depths=[2], num_heads=[2], window_size=8, upscale=2, upsampler="pixelshuffle"
    ),
}


@pytest.mark.parametrize(
    "name", ["Compact", *(pytest.param(name, marks=pytest.mark.slow) for name in list(REAL)[1:])]
)
def test_real_architectures_give_the_whole_images_result(name, small_tiles, device):
    model = lmlt_arch.load(checkpoint(REAL[name]()), device=device)
    images = torch.rand(1, 3, 171, 203, device=device)
    tiler = Tiler(model, model, Measurements())
    assert gap(tiler.run(images), model(images)) < 2e-5
    assert tiler.tiles.are_exact and len(tiler.tiles.spans(171)) > 1


@pytest.mark.parametrize("ensemble", [False, True])
def test_upscale_cuts_a_network_that_works_in_place(ensemble, small_tiles, monkeypatch):
    network = Network(3, lambda x: x.mul_(0.5))
    pixels = photo(150, 170) / np.float32(255)
    tiled = lmlt_arch.upscale(pixels, network, ensemble=ensemble)
    assert network.sizes[-1] < 150 * 170 / 4
    monkeypatch.setattr(tiling, "SMALL_PIXELS", 10**6)
    assert gap(tiled, lmlt_arch.upscale(pixels, network, ensemble=ensemble)) < 1e-5


def test_tiles_that_disagree_on_the_real_image_get_a_wider_overlap(small_tiles):
    def spread_the_brightest(x):  # the test image has no such values
        return x + F.max_pool2d((x > 1.2).float(), 41, 1, 20)

    network = Network(1, spread_the_brightest)
    images = torch.rand(1, 3, 300, 300) + (torch.rand(1, 1, 300, 300) < 3e-4)
    assert measure_reach(network, 1, LIKE).pixels == 1
    tiler = Tiler(network, network, Measurements())
    assert gap(tiler.run(images), network(images)) < 1e-5
    assert tiler.tiles.are_exact and tiler.tiles.margin > 20


def test_a_network_without_a_reach_runs_whole_if_it_fits(small_tiles, warnings_logged):
    network = Network(2, with_the_mean)
    shares = []
    upscale_pixels(network, photo(150, 170), progress=shares.append)
    assert network.sizes[-1] == 150 * 170 and not warnings_logged
    assert shares == [0, 0.5, 1, 1]  # layer by layer
    assert not any(module._forward_hooks for module in network.modules())


def test_otherwise_it_is_blended_without_a_seam_and_says_so_once(
    small_tiles, warnings_logged, monkeypatch
):
    free_memory(monkeypatch, 10**7)
    network = Network(1, with_the_mean)
    slope = np.linspace(0.2, 1, 600, dtype=np.float32)[None, :, None].repeat(300, 0).repeat(3, 2)
    shares = []
    result = upscale_pixels(network, slope, progress=shares.append)
    assert network.sizes[-1] <= 128**2 and len(set(shares)) > 10 and shares[-1] == 1
    row = result[300, 4:-4:2]
    steps = abs(np.diff(row, axis=0))
    assert steps.max() < 0.02 * np.ptp(row, axis=0).max()  # a seam would be 0.1 of that range
    upscale_pixels(network, slope)
    (warning,) = warnings_logged
    assert "600x300" in warning and "blended" in warning


def test_attention_over_the_whole_image_is_expected_to_grow_with_its_square(monkeypatch):
    def attend(x):
        tokens = F.avg_pool2d(x, 2).flatten(2)
        return x + (tokens.mT @ tokens).mean()

    free_memory(monkeypatch, 3 * 2**30)
    network = Network(1, attend)
    pixels = footprint.measure_footprint(network, network, LIKE).fitting_pixels
    assert 0.8 < (pixels / 4) ** 2 * 4 / 2**30 < 1.2


def test_tiles_shrink_when_memory_runs_out(small_tiles, monkeypatch):
    monkeypatch.setattr(tiling, "CPU_TILE_PIXELS", 10**6)

    def limited(x):
        if x[0, 0].numel() > 30_000:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    network = Network(2, limited)
    images = torch.rand(1, 3, 300, 400)
    result = Tiler(network, network, Measurements()).run(images)
    network.middle = lambda x: x
    assert gap(result, network(images)) < 1e-5


def test_a_network_that_never_fits_raises_the_error_of_the_device(small_tiles):
    def full(x):
        raise torch.OutOfMemoryError("CUDA out of memory")

    network = Network(1, full)
    with pytest.raises(torch.OutOfMemoryError):
        upscale_pixels(network, photo(100, 100))


def test_a_network_for_one_size_runs_whole(small_tiles):
    weights = torch.rand(100, 110)
    network = Network(1, lambda x: x * weights)
    assert upscale_pixels(network, photo(100, 110)).shape == (200, 220, 3)


def test_our_own_are_cut_only_where_no_back_end_has_room(small_tiles, warnings_logged, monkeypatch):
    monkeypatch.setattr(backend, "MAX_GPU_PIXELS", 100**2)
    free_memory(monkeypatch, 10**7)
    pixels = photo(150, 170)
    escanet = fast(scrambled(ESCANet(8, 1, 2)))
    whole = upscale_pixels(escanet, pixels)
    monkeypatch.setattr(backend, "free_bytes", lambda _: 10**5)
    lmlt = fast(scrambled(LMLT(8, 1, scale=2)))
    upscale_pixels(lmlt, pixels)
    assert not warnings_logged and measurements_of(lmlt, torch.device("cpu")) == Measurements()
    assert abs(upscale_pixels(escanet, pixels) - whole.astype(float)).mean() < 3
    assert "blended" in warnings_logged[0]


def test_a_back_end_that_fills_the_gpu_gives_way_to_tiles(
    small_tiles, warnings_logged, monkeypatch
):
    model = fast(scrambled(ESCANet(8, 1, 2, esab=False)))  # an ablation, which has no strips
    pixels = photo(150, 170)
    whole = upscale_pixels(model, pixels)
    usual = WholeImage.strips

    def limited(self, images):
        if images[0, 0].numel() > 100**2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return usual(self, images)

    monkeypatch.setattr(WholeImage, "strips", limited)
    assert abs(upscale_pixels(model, pixels) - whole.astype(float)).mean() < 3
    assert any("blended" in warning for warning in warnings_logged)


SCORED = """
    class Scored(nn.Sequential):
        def __init__(self, looks_everywhere):
            super().__init__(nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 12, 1))
            self.looks_everywhere = looks_everywhere

        def forward(self, x):
            x = x - x.mean() if self.looks_everywhere else x
            return nn.functional.pixel_shuffle(super().forward(x), 2) + 0.5
"""


@pytest.mark.parametrize("looks_everywhere", [False, True])
def test_a_score_is_the_whole_images_however_little_memory_is_free(
    looks_everywhere, small_tiles, custom, basicsr, monkeypatch, tmp_path
):
    custom(SCORED)
    basicsr("prepare", save_image(photo(260, 300), "a.png"), "--out", "set", "--scale", 2)
    weights = checkpoint(nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 12, 1)))
    network = {"type": "Scored", "looks_everywhere": looks_everywhere}
    file = scoring_file(tmp_path / "set", weights, network_g=network)
    assert "tiles" not in basicsr("test", "-opt", file).replace(str(tmp_path), "")
    expected = scores_of()["scores"]["Held"]["psnr"]
    free_memory(monkeypatch, 5 * 10**6)
    assert ("in exact tiles" in basicsr("test", "-opt", file)) != looks_everywhere
    assert scores_of()["scores"]["Held"]["psnr"] == pytest.approx(expected, abs=1e-5)


WITHIN_A_LIMIT = """
import sys, helpers, torch
from lmlt_arch.cli import main
torch.set_num_threads(2)
assert main(["upscale", "small.png", "-o", "warm.png", "--weights", "net.pth"]) == 0
helpers.limit_memory(10**9)
sys.exit(main(["upscale", "large.png", "-o", "out.png", "--weights", "net.pth"]))
"""


@pytest.mark.slow
@only_on_linux("ulimit -d")
def test_an_image_that_would_take_three_gigabytes_runs_in_one(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.path.parent.parent))
    model = lmlt_arch.load(checkpoint(Compact(num_conv=1, upscale=2)))
    pixels = photo(1500, 2200)
    save_image(pixels, "large.png")
    save_image(pixels[:64, :64], "small.png")
    assert "blended" not in python(WITHIN_A_LIMIT)
    result = pixels_of("out.png")
    for top, end in pairwise((0, 700, 1500)):
        start = max(top - 8, 0)
        band = torch.tensor(pixels[start : end + 8]).permute(2, 0, 1)[None] / 255
        whole = model(band)[0, :, 2 * (top - start) :][:, : 2 * (end - top)].clamp(0, 1) * 255
        assert gap(result[2 * top : 2 * end].copy(), whole.permute(1, 2, 0)) < 0.501
