import pytest
import spandrel
import torch
from helpers import checkpoint, gap, scrambled

import lmlt_arch
from lmlt_arch import LMLT, ESCANet


@pytest.mark.parametrize("network", [LMLT(8, 1, gelu=False), ESCANet(8, 1, share_projection=True)])
def test_safetensors_come_back_through_load_and_spandrel(network, basicsr):
    basicsr("export", "--weights", checkpoint(scrambled(network)), "-o", "m.safetensors")
    images = torch.rand(1, 3, 9, 9)
    assert gap(lmlt_arch.load("m.safetensors")(images), network(images)) < 1e-5
    lmlt_arch.register_spandrel()
    for file in ("net.pth", "m.safetensors"):
        model = spandrel.ModelLoader().load_from_file(file)
        assert gap(model(images), network(images).clamp(0, 1)) < 1e-5


@pytest.mark.parametrize(
    ("network", "tiling"),
    [
        (LMLT(8, 2, scale=3), "SUPPORTED"),
        (ESCANet(8, 2, scale=3), "DISCOURAGED"),
        (ESCANet(8, 2, scale=2, layout="wide", layer_norm=False), "DISCOURAGED"),
    ],
)
def test_spandrel_detects_and_runs_both(network, tiling):
    lmlt_arch.register_spandrel()
    torch.save({"params_ema": scrambled(network).state_dict()}, "net.pth")
    model, ours = spandrel.ModelLoader().load_from_file("net.pth"), lmlt_arch.load("net.pth")
    assert (model.architecture.id, model.scale) == (type(network).__name__, network.scale)
    assert model.tiling.name == tiling and model.model.describe() == ours.describe()
    images = torch.rand(1, 3, 13, 21)
    assert gap(model(images), ours(images).clamp(0, 1)) < 1e-6
    assert model.to(torch.bfloat16)(images.bfloat16()).isfinite().all()
