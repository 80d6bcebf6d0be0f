"""The training kernel against float64: on a GPU if there is one, or in Triton's interpreter."""

import copy
import importlib
import random

import pytest
import torch
from helpers import gap, need_triton, scrambled
from torch._subclasses import FakeTensorMode

from lmlt_arch import LMLT
from lmlt_arch.analysis.bench.plain import Plain
from lmlt_arch.archs.lmlt_arch import Variant, WindowAttention
from lmlt_arch.engine.devices import without_tf32
from lmlt_arch.engine.gpu import attention
from lmlt_arch.engine.gpu.support import unsupported_reason
from lmlt_arch.engine.training import ready_for_training
from lmlt_arch.families.lmlt import plain

need_triton()
importlib.import_module("lmlt_arch.engine.gpu.operators")
TOLERANCE = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@pytest.fixture(autouse=True)
def true_float32(quick_interpreter):
    with without_tf32():
        yield


def level(channels, device):
    assert unsupported_reason(device) is None
    layer = scrambled(WindowAttention(channels, Variant(), 0, 0))
    layer.qkv.weight.mul_(3)  # a softmax that is far from even
    right = copy.deepcopy(layer).double().requires_grad_()
    layer.__class__ = attention.TritonAttention
    return layer.to(device).requires_grad_(), right


def distance(found, right):
    return float((found.detach().cpu().double() - right.detach()).norm() / right.detach().norm())


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("channels", [9, 15, 21, 32])
def test_a_level_and_its_gradients(channels, dtype, device):
    if (device.type, dtype) == ("cpu", torch.bfloat16):
        pytest.skip("Triton's interpreter has no bfloat16")
    chance = random.Random(f"{channels} {dtype}")
    n, down, across = chance.choice([(2, 1, 1), (1, 2, 1), (1, 1, 2)])
    if device.type == "cuda":
        n, down, across = (chance.randint(2, 9) for _ in range(3))
    layer, right = level(channels, device)
    layout = chance.choice([torch.channels_last, torch.contiguous_format])
    whole = torch.randn(n, 3 * channels, 8 * down, 8 * across).contiguous(memory_format=layout)
    x, x64 = (t[:, channels:-channels].requires_grad_() for t in (whole.to(device), whole.double()))
    with torch.autocast(device.type, dtype, dtype != torch.float32):
        output = layer(x)
    expected = plain._attention(right, x64)
    gradient = torch.randn(x.shape)
    assert output.dtype == dtype and "window_attention" in output.grad_fn.name()
    found = torch.autograd.grad(output, [x, *layer.parameters()], gradient.to(output))
    wanted = torch.autograd.grad(expected, [x64, *right.parameters()], gradient.double())
    assert max(map(distance, [output, *found], [expected, *wanted])) < TOLERANCE[dtype]


@pytest.mark.slow
def test_a_network_trains_on_the_float64_gradients(device):
    network = scrambled(LMLT(36, 1, scale=2)).requires_grad_()
    images = torch.rand(1, 3, 50, 64)
    right = Plain(copy.deepcopy(network).double())
    ready_for_training(network.to(device), "float32", "triton")
    for module, x in ((network, images.to(device)), (right, images.double())):
        (module(x) - 0.5).square().sum().backward()
    for ours, theirs in zip(network.parameters(), right.parameters(), strict=True):
        assert gap(ours.grad.cpu(), theirs.grad) < 1e-4 * max(float(theirs.grad.abs().max()), 1)


def test_an_edit_after_the_swap_is_honoured(device):
    layer, right = level(9, device)
    for each in (layer, right):
        each.get_v.padding_mode = "replicate"
    x = torch.randn(1, 9, 8, 8)
    assert distance(layer(x.to(device)), right(x.double())) < 1e-5


def test_the_operator_is_fit_for_the_compiler(device):
    layer, _ = level(9, device)
    x = torch.randn(1, 9, 8, 8, device=device, requires_grad=True)
    compiled = torch.compile(lambda x: layer(x).sin().sum(), backend="aot_eager", fullgraph=True)
    found = torch.autograd.grad(compiled(x), [x, *layer.parameters()])
    wanted = torch.autograd.grad(layer(x).sin().sum(), [x, *layer.parameters()])
    assert all(map(torch.equal, found, wanted))
    with FakeTensorMode(allow_non_fake_inputs=True):
        promised = layer(x)
    assert promised.stride() == layer(x).stride()


def test_a_gpu_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "8.0" in unsupported_reason.__wrapped__(torch.device("cuda"))
