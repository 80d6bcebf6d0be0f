import importlib.util
import random
import sys

import numpy as np
import pytest
import torch
from helpers import PUBLISHED, REPOSITORY, answer_key, gap, scrambled
from test_layout import imported

import lmlt_arch
from lmlt_arch import LMLT, ESCANet, FFTLoss
from lmlt_arch.recipes.table import RECIPES
from lmlt_arch.weights.building import build_network
from lmlt_arch.weights.cost import count_parameters, multiply_adds, paper_input
from lmlt_arch.weights.loading import load_network

SMALL = {
    "LMLT": lambda: LMLT(8, 2, scale=3),
    "split": lambda: ESCANet(8, 2, scale=2),
    "wide": lambda: ESCANet(6, 2, scale=2, layout="wide"),
    "wide, no norm": lambda: ESCANet(6, 2, scale=4, layout="wide", layer_norm=False),
}
PARAMETERS = {
    "LMLT_Tiny": (239_340, 244_215, 251_040),
    "LMLT_Small": (356_556, 361_431, 368_256),
    "LMLT_Base": (652_332, 660_447, 671_808),
    "LMLT_Large": (1_268_076, 1_279_431, 1_295_328),
    "ESCANet_Base": (333_616, 342_271, 354_388),
}
GOLDEN = REPOSITORY / "tests/golden"
RANDOM = sorted(file.stem for file in GOLDEN.glob("*.pth"))


@pytest.mark.parametrize("size", PARAMETERS)
def test_parameter_counts_are_exact(size):
    networks = (build_network(RECIPES[f"{size}_x{s}"].network_g) for s in (2, 3, 4))
    assert tuple(map(count_parameters, networks)) == PARAMETERS[size]


@pytest.mark.parametrize(
    ("name", "billions"),
    {
        "LMLT_Tiny_x2": 58.7,
        "LMLT_Small_x3": 41.3,
        "LMLT_Base_x4": 40.7,
        "LMLT_Large_x2": 306.1,
        "ESCANet_Base_x4": 18.9,
        "LMLT_Tiny_no_pooling_x2": 67,
        "LMLT_Tiny_no_pooling_no_merge_x2": 64,
        "LMLT_Tiny_mhsa_x2": 72,
    }.items(),
)
def test_multiply_adds_are_the_papers(name, billions):
    recipe = RECIPES[name]
    count = multiply_adds(build_network(recipe.network_g), *paper_input(recipe.scale))
    assert count / 1e9 == pytest.approx(billions, rel=0.01)


@pytest.mark.parametrize("name", [*RANDOM, *PUBLISHED])
def test_golden_outputs(name, request):
    arrays = np.load(GOLDEN / f"{name}.npz")
    folder = GOLDEN if name in RANDOM else request.getfixturevalue("published_weights")
    weights = folder / f"{name}.pth"
    images = torch.from_numpy(arrays["input"])
    network = load_network(weights).network
    # The authors crop before LMLT's last convolution, which we do only in training.
    inner = np.s_[..., : -network.scale, : -network.scale] if "LMLT" in name else ...
    for output in (network(images), lmlt_arch.load(weights)(images), answer_key(network, images)):
        assert gap(output[inner], arrays["output"][inner]) < 1e-4
    assert gap(network.train()(images), arrays["output"]) < 1e-4


@pytest.mark.parametrize("name", PUBLISHED[:3])
def test_flat_white_has_no_dark_edge(name, published_weights, monkeypatch):
    weights = published_weights / f"{name}.pth"
    white = torch.ones(1, 3, 45, 70)
    network = load_network(weights).network
    outputs = [network(white), answer_key(network, white), lmlt_arch.load(weights)(white)]
    monkeypatch.setenv("LMLT_ARCH_KERNEL", "off")
    for output in (*outputs, lmlt_arch.load(weights)(white)):
        assert (output.clamp(0, 1) * 255).round().min() >= 252


@pytest.mark.parametrize("kind", SMALL)
def test_any_size_gives_the_plain_networks_answer(kind):
    network = scrambled(SMALL[kind]()).double()
    chance = random.Random(1)
    sizes = [(1, 1), (1, 70), (2, 3), (32, 33), (64, 65)]
    for h, w in sizes + [(chance.randint(1, 99), chance.randint(1, 99)) for _ in range(4)]:
        images = torch.rand(2, 3, h, w, dtype=torch.float64)
        assert gap(network(images), answer_key(network, images)) < 1e-9


@pytest.mark.parametrize("kind", SMALL)
@pytest.mark.parametrize("blank_weights", [False, True])
def test_flat_images_give_finite_outputs_and_gradients(kind, blank_weights):
    network = SMALL[kind]()
    if blank_weights:  # then every pixel is constant over channels: 0/0 in a naive ESAB
        network.load_state_dict({k: 0 * v for k, v in network.state_dict().items()})
    for level, side in ((0.0, 1), (0.0, 16), (1.0, 9)):
        images = torch.full((2, 3, side, side), level, requires_grad=True)
        output = network(images)
        gradients = torch.autograd.grad(output.sum(), [images, *network.parameters()])
        assert all(t.isfinite().all() for t in (output, *gradients))


@pytest.mark.parametrize("rate", ["attn_drop_rate", "drop_rate", "drop_path_rate"])
def test_drop_rates_act_in_training_only(rate):
    network = LMLT(8, 2, **{rate: 0.5}).requires_grad_(False)
    images = torch.rand(4, 3, 8, 8)
    assert gap(network(images), network(images)) > 0
    assert gap(network.eval()(images), answer_key(network, images)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "settings", "word"),
    [
        (LMLT, {"dim": 30}, "divide"),
        (LMLT, {"scale": 2, "upscaling_factor": 4}, "upscaling_factor"),
        (LMLT, {"position": "absolute"}, "position"),
        (ESCANet, {"dim": 7}, "even"),
        (ESCANet, {"layout": "narrow"}, "layout"),
        (ESCANet, {"n_blocks": 0}, "positive"),
    ],
)
def test_impossible_networks_are_refused(kind, settings, word):
    with pytest.raises(ValueError, match=word):
        kind(**settings)


@pytest.mark.parametrize("name", ["LMLT", "ESCANet"])
def test_an_architecture_file_stands_alone(name):
    path = REPOSITORY / "lmlt_arch" / "archs" / f"{name.lower()}_arch.py"
    specification = importlib.util.spec_from_file_location("alone", path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    assert getattr(module, name)(8, 1, scale=2)(torch.rand(1, 3, 5, 4)).shape == (1, 3, 10, 8)
    modules = {name.partition(".")[0] for name in imported(path.read_text(), "archs")}
    assert modules - sys.stdlib_module_names == {"torch"}
    assert "SPDX-License-Identifier: MIT" in path.read_text()


def test_fft_loss_is_the_mean_gap_of_real_and_imaginary_parts():
    a, b = torch.rand(2, 2, 3, 9, 12)
    spectrum = np.fft.rfft2(a.numpy()) - np.fft.rfft2(b.numpy())
    expected = np.abs([spectrum.real, spectrum.imag]).mean()
    assert float(FFTLoss(0.05)(a, b)) == pytest.approx(0.05 * expected, rel=1e-5)
    assert FFTLoss()(a.bfloat16(), b.bfloat16()).dtype == torch.float32
