import copy
import random

import pytest
import torch
from helpers import answer_key, checkpoint, fast, gap, make_esab_matter, scrambled, with_cpu_kernels

from lmlt_arch import LMLT, ESCANet, load
from lmlt_arch.analysis.bench.plain import Plain
from lmlt_arch.engine import pytorch_backends
from lmlt_arch.engine.cpu import native
from lmlt_arch.families import family_of

PATHS = ["off", *native.runnable()]


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    monkeypatch.setenv("LMLT_ARCH_KERNEL", request.param)
    monkeypatch.setattr(pytorch_backends, "CPU_PIXELS", 1)  # as many strips as there can be
    threads = torch.get_num_threads()
    yield request.param
    torch.set_num_threads(threads)


def test_the_kernel_was_built_and_is_the_default():
    assert "fused CPU kernel" in load(checkpoint(LMLT(8, 1))).describe()


@pytest.mark.parametrize("kind", ["LMLT", "split", "wide"])
def test_every_path_gives_the_float64_answer(kind, path):
    chance = random.Random(f"{kind} {path}")
    sizes = [(1, 1), (64, 64), (65, 129), (7, 530), (530, 3)]
    for h, w in sizes + [(chance.randint(1, 150), chance.randint(1, 150)) for _ in range(4)]:
        width = chance.randint(1, 10)
        blocks = chance.randint(1, 2)
        scale = chance.randint(1, 4)
        ratio = chance.uniform(0.6, 2.5)
        if kind == "LMLT":
            network = LMLT(4 * width, blocks, ratio, scale)
        else:
            network = ESCANet(2 * width + 2, blocks, scale, expand_rate=ratio, layout=kind)
        images = torch.rand(chance.randint(1, 3), 3, h, w)
        torch.set_num_threads(chance.randint(1, 3) if path != "off" else 1)
        model = fast(scrambled(network))
        output = model(images)
        assert not any(model.forward.faults.values())  # or a later back end has served
        torch.set_num_threads(1)
        assert gap(output, answer_key(network, images)) < 1e-4, (h, w, width)


def gradients(network, images):
    network.train().requires_grad_().zero_grad()
    (network(images) - 0.5).square().sum().backward()
    return [parameter.grad.clone() for parameter in network.parameters()]


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_the_fast_training_step_gives_the_float64_gradients(kind, path):
    chance = random.Random(f"{kind.__name__} {path}")
    for h, w in [(64, 64), (chance.randint(9, 100), chance.randint(65, 100))]:
        network = scrambled(kind(4 * chance.randint(2, 10), 1, scale=chance.randint(2, 4)))
        images = torch.rand(chance.randint(1, 3), 3, h, w)
        expected = gradients(Plain(copy.deepcopy(network).double()), images.double())
        torch.set_num_threads(chance.randint(1, 3))
        found = gradients(with_cpu_kernels(network), images)
        for ours, right in zip(found, expected, strict=True):
            assert gap(ours, right) < 1e-4 * max(float(right.abs().max()), 1)
        assert all(map(torch.equal, found, gradients(network, images)))  # resuming rests on this
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    "switches", [{"heads": 2}, {"position": "rpe"}, {"attn_drop_rate": 0.5}, {"levels": 1}], ids=str
)
def test_the_fast_training_step_keeps_a_variant_what_it_is(switches):
    network = scrambled(LMLT(8, 1, **switches))
    images = torch.rand(1, 3, 20, 20)
    results = []
    for module in (with_cpu_kernels(copy.deepcopy(network)), network):
        torch.manual_seed(1)
        results.append(torch.cat([part.flatten() for part in gradients(module, images)]))
    assert gap(*results) < 1e-5 * float(results[1].abs().max())


@pytest.mark.parametrize("name", ["LMLT_Tiny_x2", "ESCANet_Base_x3"])
def test_trained_weights_stay_within_tolerance_even_on_noise(name, published_weights):
    model = load(published_weights / f"{name}.pth")
    noise = torch.rand(1, 3, 70, 100)
    assert gap(model(noise), answer_key(model, noise)) < 1e-4


def test_esab_is_computed_where_it_matters(path):
    network = scrambled(ESCANet(8, 1, 2))
    images = torch.rand(1, 3, 40, 30)
    make_esab_matter(network)
    without = copy.deepcopy(network)
    without.unimix[0].se_block[1].esab = torch.nn.Identity()
    assert gap(without(images), network(images)) > 1e-3
    assert gap(fast(network)(images), answer_key(network, images)) < 1e-4


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_changed_weights_are_never_served_stale(kind, path):
    network = scrambled(kind(8, 1))
    images = torch.rand(1, 3, 12, 12)
    model = fast(network)
    for parameter in list(network.parameters())[::5]:
        before = model(images)
        parameter.data.add_(0.3 * torch.randn_like(parameter))  # as BasicSR's EMA writes
        assert gap(model(images), before) > 0
        assert gap(model(images), answer_key(network, images)) < 1e-4


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_a_loaded_module_behaves_like_a_module(kind):
    network = scrambled(kind(8, 1))
    images = torch.rand(2, 3, 12, 10)
    model = load(checkpoint(network))
    expected = network(images)
    strided = images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    assert gap(model(strided), expected) < 1e-5 and torch.equal(strided, images)
    assert gap(copy.deepcopy(model).double()(images.double()), expected) < 1e-5
    assert model(images.clone().requires_grad_()).grad_fn is not None
    model.requires_grad_().train()(images).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    for bad, word in ((images[0], "shape"), (images[:, :1], "shape"), (images.byte(), "uint8")):
        with pytest.raises(ValueError, match=word), torch.no_grad():
            model.eval()(bad)


def test_without_a_built_kernel_pytorch_serves_and_says_so(monkeypatch):
    monkeypatch.setattr(native, "runnable", dict)
    network = scrambled(LMLT(8, 1))
    images = torch.rand(1, 3, 9, 9)
    model = fast(network, "bfloat16")
    assert "PyTorch path" in model.describe() and "install again" in model.describe()
    assert "in float32" in model.describe()
    assert gap(model(images), network(images)) < 1e-5


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_strips_work_under_half_precision(kind, device):
    network = scrambled(kind(8, 2))
    images = torch.rand(1, 3, 70, 300)
    expected = answer_key(network, images)
    model = fast(network).to(device)
    assert gap(model(images.to(device)).cpu(), expected) < 1e-4
    with torch.autocast(device.type, torch.bfloat16), torch.no_grad():
        output = torch.cat([*family_of(model).striping.run(model, images.to(device), 16)], dim=2)
    assert output.dtype == torch.float32 and 0 < gap(output.cpu(), expected) < 0.1
