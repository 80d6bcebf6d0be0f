import random
from functools import partial
from pathlib import Path

import ncnn
import pytest
import runtimes
import torch
from conftest import give_up
from helpers import checkpoint, gap, scrambled, tree
from weights.test_baselines import theirs

import lmlt_arch
from lmlt_arch import LMLT, ESCANet
from lmlt_arch.archs.lmlt_arch import mirror_to_cells
from lmlt_arch.families.lmlt import ncnn_form

MODEL = Path("m.param")


def export(weights, *flags):
    return "export", "--weights", weights, "-o", MODEL, *flags


def worst_gap(weights, sizes, channels=3, **settings):
    network = lmlt_arch.load(weights)
    inputs = [0.4 + 0.2 * torch.rand(1, channels, *size) for size in sizes]
    outputs = runtimes.ncnn(MODEL, [images.numpy() for images in inputs], **settings)
    return max(gap(output, network(images)) for output, images in zip(outputs, inputs, strict=True))


@pytest.mark.slow
def test_the_published_weights_run_on_the_cpu_and_on_vulkan(published_weights, basicsr, workspace):
    weights = published_weights / "LMLT_Tiny_x4.pth"
    assert "ncnn agrees within" in basicsr(*export(weights))
    assert {path.name for path in workspace.iterdir()} == {"m.param", "m.bin"}
    assert worst_gap(weights, [(1, 2), (31, 67), (129, 15), (64, 64)]) < 1e-5

    # An older ncnn would misread a batch axis, and a layer without a shader runs on the CPU.
    layers = [line.split() for line in MODEL.read_text().splitlines()[2:]]
    assert not [words for words in layers if words[0] == "Reshape" and "12=0" in words]
    assert "MatMul" not in {words[0] for words in layers}

    if not ncnn.get_gpu_count():
        give_up("This needs a Vulkan driver: see docs/development.md")
    on_vulkan = partial(worst_gap, weights, [(1, 2), (31, 67)], vulkan=True)
    assert on_vulkan() < 1 / 255  # its GELU is the tanh approximation
    assert on_vulkan(half=True) < 2 / 255


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"heads": 2, "levels": 2, "in_chans": 1, "scale": 3},
        {"heads": 2, "position": "rpe", "aggregation": False, "scale": 1},
        {"position": None, "pooling": False, "modulation": False, "scale": 2},
    ],
)
def test_variants_run_at_random_sizes_with_their_mean_and_std(settings, basicsr):
    network = scrambled(LMLT(8, 1, **settings))
    pick = random.Random(0)
    for name, weight in network.named_parameters():
        if name.endswith("relative_bias"):
            weight.normal_()
    training = {"mean": [0.2, 0.4, 0.6][: settings.get("in_chans", 3)], "std": [0.5]}
    torch.save({"params": network.state_dict(), "training": training}, "net.pth")
    basicsr(*export("net.pth"))
    sizes = [(pick.randint(1, most), pick.randint(1, 200)) for most in (2, 9, 40, 140) * 4]
    assert worst_gap("net.pth", sizes, settings.get("in_chans", 3)) < 1e-5


@pytest.mark.filterwarnings("ignore")
def test_the_padding_is_the_networks_at_every_size():
    traced = torch.jit.trace(ncnn_form._mirror_rows, torch.rand(1, 1, 70, 64), check_trace=False)
    for rows in range(1, 200):
        x = torch.rand(1, 1, rows, 64)
        assert torch.equal(traced(x), mirror_to_cells(x))


@pytest.mark.slow
def test_float16_halves_the_weights(basicsr):
    weights = checkpoint(scrambled(LMLT(8, 1)))
    basicsr(*export(weights))
    full = Path("m.bin").stat().st_size
    basicsr(*export(weights, "--precision", "float16", "--force"))
    assert Path("m.bin").stat().st_size < 0.55 * full and worst_gap(weights, [(20, 70)]) < 1e-3


@pytest.mark.slow
def test_another_network_exports_fused(basicsr):
    basicsr(*export(weights := theirs("span")))
    assert MODEL.read_text().count("\nConvolution ") == 22
    assert worst_gap(weights, [(19, 37)]) < 1e-4


def test_escanet_is_refused_with_the_reason(basicsr):
    assert "adaptive pooling" in basicsr.refuses(*export(checkpoint(ESCANet(8, 1))))


def test_neither_file_replaces_one_that_exists(weights, basicsr):
    Path("m.bin").write_bytes(b"mine")
    assert "m.bin would be overwritten" in basicsr.refuses(*export(weights))
    assert tree(".") == {Path("m.bin"): b"mine"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pad", "message"),
    [
        (lambda x: mirror_to_cells(x)[:, :, :, : x.size(3)], "failed on this network"),
        (lambda x, right=ncnn_form._mirror_rows: right(x) * 0.5, "ncnn differs"),
    ],
)
def test_a_model_that_ncnn_gets_wrong_replaces_nothing(pad, message, weights, basicsr, monkeypatch):
    monkeypatch.setattr(ncnn_form, "_mirror_rows", pad)
    for file in (MODEL, Path("m.bin")):
        file.write_bytes(b"old")
    assert message in basicsr.refuses(*export(weights, "--force"))
    assert tree(".") == {MODEL: b"old", Path("m.bin"): b"old"}
