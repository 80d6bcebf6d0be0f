"""The inference kernels against float64: on a GPU if there is one, or in Triton's interpreter."""

import json
import os
import random
import shutil
import sys
import weakref
from pathlib import Path

import pytest
import torch
from helpers import (
    answer_key,
    fast,
    gap,
    make_esab_matter,
    need_triton,
    process,
    scores_of,
    scrambled,
)
from torch.utils._python_dispatch import TorchDispatchMode

from lmlt_arch import LMLT, ESCANet
from lmlt_arch.engine.devices import arithmetic

need_triton()
triton = pytest.importorskip("triton")
lmlt = pytest.importorskip("lmlt_arch.engine.gpu.lmlt")
escanet = pytest.importorskip("lmlt_arch.engine.gpu.escanet")

pytestmark = pytest.mark.usefixtures("quick_interpreter")
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


def sharp(network):
    """With more of the output coming from attention than in a new network."""
    for name, weight in scrambled(network).named_parameters():
        if name.endswith(("qkv.weight", "proj.weight", "aggr.weight")) and "lhsb" in name:
            weight.mul_(1.5)
    return network


@torch.no_grad()
def error(network, shape, dtype, device, max_pixels=1 << 21, white=1):
    if (device.type, dtype) == ("cpu", torch.bfloat16):
        pytest.skip("Triton's interpreter has no bfloat16")
    images = torch.rand(shape) * white
    images[..., 0, 0] = white
    expected = answer_key(network, images)
    if isinstance(network.to(device), LMLT):
        fused = lmlt.Fused(network, dtype, max_pixels)
    else:
        fused = escanet.Fused(network, dtype)
    with arithmetic(device, "float32"):
        output = torch.cat([*fused(images.to(device))], dim=2).cpu()
    return gap(output, expected) / max(float(expected.abs().max()), 1)


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """`torch.empty` then holds NaN, which shows any value that is read before it is written."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("dim", [36, 60, 84])
def test_every_published_width_on_a_random_size(dim, dtype, device):
    chance = random.Random(f"{dim} {dtype}")
    on_gpu = device.type == "cuda"
    network = sharp(LMLT(dim, 3 if on_gpu else 1, scale=chance.randint(2, 4)))
    n, side = (3, 300) if on_gpu else (1, 64)
    shape = (n, 3, chance.randint(1, side), chance.randint(1, side))
    assert error(network, shape, dtype, device) < TOLERANCE[dtype]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "shape", "max_pixels"),
    [
        ({"dim": 4, "scale": 1}, (1, 3, 65, 70), 1 << 21),  # the corners of four cells meet
        ({"dim": 8, "scale": 2, "n_blocks": 2}, (1, 3, 130, 5), 1),  # three strips
        ({"dim": 12, "scale": 9, "in_chans": 1, "ffn_scale": 0.7}, (2, 1, 1, 1), 1 << 21),
    ],
    ids=["cells", "strips", "batch"],
)
def test_cells_strips_and_images_join_without_seams(settings, shape, max_pixels, device):
    network = sharp(LMLT(**{"n_blocks": 1} | settings))
    assert error(network, shape, torch.float32, device, max_pixels) < TOLERANCE[torch.float32]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_escanet_on_random_sizes(dtype, device):
    chance = random.Random(str(dtype))
    side = 300 if device.type == "cuda" else 40
    for h, w in [(1, 1), (15, 16), *((chance.randint(1, side), w) for w in (23, side))]:
        sizes = (chance.choice([32, 64]), 2, chance.randint(1, 4))
        network = scrambled(ESCANet(*sizes, expand_rate=chance.uniform(0.5, 2)))
        assert error(network, (chance.randint(1, 2), 3, h, w), dtype, device) < TOLERANCE[dtype]


@pytest.mark.slow
@pytest.mark.parametrize("white", [65_535, 1e9])
@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_float32_takes_inputs_past_the_range_of_float16(kind, white, device):
    network = scrambled(kind(32, 1, scale=2))
    found = error(network, (1, 3, 9, 12), torch.float32, device, white=white)
    assert found < TOLERANCE[torch.float32]


def test_escanets_esab_is_computed_where_it_matters(device):
    network = scrambled(ESCANet(32, 1, 2))
    images = torch.rand(1, 3, 21, 19)
    sem = make_esab_matter(network)
    expected = network(images)
    with torch.no_grad():
        esab = sem.esab
        sem.esab = torch.nn.Identity()
        assert gap(network(images), expected) > 1e-3
    sem.esab = esab
    assert error(network, images.shape, torch.float32, device) < TOLERANCE[torch.float32]


def test_it_is_a_back_end_that_follows_the_weights(device, monkeypatch):
    monkeypatch.setenv("LMLT_ARCH_KERNEL", "triton")
    network = scrambled(ESCANet(32, 1, 2))
    images = torch.rand(1, 3, 9, 12)
    model = fast(network).to(device)
    for _ in range(4):  # on a GPU, the last calls replay a graph
        for parameter in list(network.parameters())[::3]:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
        expected = answer_key(network, images.to(device))
        assert gap(model(images.to(device)), expected) < 1e-4
    assert "fused Triton" in model.describe()
    others = (ESCANet(8, 1), ESCANet(32, 1, esab=False), LMLT(8, 1, heads=2), LMLT(132, 1))
    assert not any("Triton" in fast(other.to(device)).describe() for other in others)


class Launches(TorchDispatchMode):
    """Records our kernels in place of running them, and each operator of torch's that does work."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names = []
        for kernel in (*vars(lmlt.kernels).values(), *vars(escanet.kernels).values()):
            if isinstance(kernel, triton.runtime.KernelInterface):
                record = lambda *_, name=kernel.fn.__name__, **__: self.names.append(name)  # noqa: E731
                monkeypatch.setattr(kernel, "run", record)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in function.tags  # a graph could not hold it
        if not function.is_view and "empty" not in function.__name__:
            self.names.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_block_of_lmlt_takes_five_launches_and_seven_in_strips(dtype, monkeypatch):
    def launches(blocks, max_pixels):
        fused = lmlt.Fused(LMLT(36, blocks).requires_grad_(False), dtype, max_pixels)
        images = torch.rand(1, 3, 180, 320)
        with Launches(monkeypatch) as seen:
            strips = len(list(fused(images)))
        return len(seen.names) / strips

    assert launches(8, 1 << 21) - launches(7, 1 << 21) == 5 and launches(8, 1 << 21) <= 7 * 8
    assert 5 < launches(8, 1) - launches(7, 1) <= 7


def test_4k_takes_no_more_memory_than_1080p(monkeypatch):
    """On the meta device, with the kernels left out."""
    fused = lmlt.Fused(LMLT(84).requires_grad_(False).to("meta"), torch.float16, 1 << 21)
    peaks = []
    Launches(monkeypatch)
    empty = torch.Tensor.new_empty
    live = weakref.WeakValueDictionary()

    def watched(*arguments, **settings):
        live[object()] = tensor = empty(*arguments, **settings)
        peaks[-1] = max(peaks[-1], sum(each.nbytes for each in live.values()))
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", watched)
    for h, w in ((1080, 1920), (2160, 3840), (21600, 3840)):
        peaks.append(0)
        assert (
            sum(strip.shape[2] for strip in fused(torch.empty(1, 3, h, w, device="meta"))) == 4 * h
        )
    assert peaks[2] == peaks[1] <= peaks[0] < 1.6e9


def builds_of(*cases):
    script = Path(__file__).parents[1] / "triton_builds.py"
    environment = dict(os.environ)
    del environment["TRITON_INTERPRET"]
    lines = process(sys.executable, script, *cases, env=environment).splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 90, 120])
def test_they_compile_for_each_gpu(capability):
    sizes = ("LMLT_Tiny_x2", "LMLT_Base_x3", "LMLT_Large_x4", "ESCANet_Base_x4")
    cases = [f"{size}:float16" for size in sizes] + [f"{size}:float32" for size in sizes[2:]]
    cases += ["LMLT_Large_x4:bfloat16", "9:float32", "21:bfloat16"]
    builds = builds_of(*(f"{capability}:{case}" for case in cases))
    assert {build["target"] for build in builds} == {f"sm_{capability}"}
    assert len([build for build in builds if "Tiny" in build["case"]]) == 6  # for all its shapes
    for build in builds:
        assert build["matrix_instructions"] or build["kernel"] == "pool", build
        assert build["wide_async_loads"] or build["kernel"] not in ("ccm", "to_image"), build
        assert build["shared_bytes"] <= 99 * 1024, build  # what a consumer GPU allows
        if "float32" not in build["case"] and build["kernel"] != "backward":
            assert build["spilled_bytes"] == 0, build


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0.001), ("float16", 0.01)])
@pytest.mark.parametrize(
    ("name", "psnr"), [("LMLT_Tiny_x4", 32.1873), ("ESCANet_Base_x3", 34.5002)]
)
def test_set5(
    name, psnr, precision, tolerance, published_weights, benchmarks, basicsr, device, monkeypatch
):
    if device.type == "cpu" and not os.environ.get("LMLT_ARCH_SLOW_TESTS"):
        pytest.skip("This takes the interpreter many minutes: set LMLT_ARCH_SLOW_TESTS=1")
    monkeypatch.setenv("LMLT_ARCH_KERNEL", "triton")
    basicsr("init", ".")
    shutil.copytree(benchmarks / "Set5", "datasets/benchmark/Set5")
    forced = [
        f"path:pretrain_network_g={published_weights}/{name}.pth",
        f"val:precision={precision}",
    ]
    log = basicsr("test", "-opt", f"options/test_{name}.yml", "--force_yml", *forced)
    assert f"fused Triton path on {device}, in {precision}" in log
    assert scores_of(name)["scores"]["Set5"]["psnr"] == pytest.approx(psnr, abs=tolerance)
