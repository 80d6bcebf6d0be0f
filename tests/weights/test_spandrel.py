import pytest
import safetensors.torch
import spandrel
import torch
from helpers import checkpoint, gap, saved, scrambled, train_file
from spandrel.architectures.Compact import Compact
from spandrel.architectures.RealCUGAN import UpCunet2x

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
    model = spandrel.ModelLoader().load_from_file("net.pth")
    ours = lmlt_arch.load("net.pth")
    assert (model.architecture.id, model.scale) == (type(network).__name__, network.scale)
    assert model.tiling.name == tiling and model.model.describe() == ours.describe()
    images = torch.rand(1, 3, 13, 21)
    assert gap(model(images), ours(images).clamp(0, 1)) < 1e-6
    assert model.to(torch.bfloat16)(images.bfloat16()).isfinite().all()


@pytest.mark.parametrize("key", [None, "params"])
def test_real_cugan_pro_keeps_its_input_range(key):
    file = "cugan.pth"
    torch.save(UpCunet2x().state_dict() | {"pro": 1}, file)
    images = torch.rand(1, 3, 40, 40)
    expected = spandrel.ModelLoader().load_from_file(file).eval()(images)
    state = torch.load(file) | {"epoch": 3}
    torch.save({key: state} if key else state, "pro.pth")
    assert gap(lmlt_arch.load("pro.pth")(images).clamp(0, 1), expected) < 1e-6


@pytest.mark.parametrize("kind", [LMLT, ESCANet, Compact])
def test_the_counters_of_thop_and_of_averaging_are_no_weights(kind):
    network = scrambled(kind(num_feat=8, num_conv=1) if kind is Compact else kind(8, 1))
    images = torch.rand(1, 3, 9, 9)
    for module in network.modules():
        module.register_buffer("total_ops", torch.zeros(1, dtype=torch.float64))
        module.register_buffer("total_params", torch.zeros(1, dtype=torch.float64))
    file = checkpoint(torch.optim.swa_utils.AveragedModel(network))
    assert gap(lmlt_arch.load(file)(images), network(images)) < 1e-5


def test_a_file_that_thop_has_counted_loads():
    network = scrambled(LMLT(8, 1))
    for module in network.modules():
        module.register_buffer("total_ops", torch.zeros(1, dtype=torch.float64))
        module.register_buffer("total_params", torch.zeros(1, dtype=torch.float64))
    file = checkpoint(network)
    lmlt_arch.register_spandrel()
    images = torch.rand(1, 3, 9, 9)
    expected = spandrel.ModelLoader().load_from_file(file)(images)
    assert gap(lmlt_arch.load(file)(images).clamp(0, 1), expected) < 1e-6


def test_mean_and_std_come_along_however_a_host_reads_the_file(data, basicsr):
    normalized = {"datasets__train__mean": [0.5, 0.4, 0.3], "datasets__train__std": [0.25]}
    basicsr("train", "-opt", train_file(data, steps=1, **normalized))
    file = "experiments/run/models/net_g_latest.pth"
    basicsr("export", "--weights", file, "-o", "m.safetensors")
    lmlt_arch.register_spandrel()
    loader = spandrel.ModelLoader()
    images = torch.rand(1, 3, 9, 9)
    expected = lmlt_arch.load(file)(images).clamp(0, 1)
    for state in (
        torch.load(file),
        saved()["params_ema"],
        {"params": saved()["params_ema"]},
        safetensors.torch.load_file("m.safetensors"),
        loader.load_state_dict_from_file(file),
        loader.load_state_dict_from_file("m.safetensors"),
    ):
        assert gap(loader.load_from_state_dict(state)(images), expected) < 1e-6
    bare = dict(saved()["params_ema"])  # without the record, which shows that it matters
    assert gap(loader.load_from_state_dict(bare)(images), expected) > 0.05
    ESCANet(8, 1, 2).load_state_dict(saved()["params_ema"])  # a fork loads it strictly


def test_a_subclass_stays_itself_however_a_host_reads_the_file(custom, data, basicsr):
    custom(
        """
        @ARCH_REGISTRY.register()
        class Brighter(ESCANet):
            def forward(self, x):
                return super().forward(x) + 0.25
        """
    )
    basicsr("train", "-opt", train_file(data, steps=1, network_g__type="Brighter"))
    file = "experiments/run/models/net_g_latest.pth"
    basicsr("export", "--weights", file, "-o", "m.safetensors")
    lmlt_arch.register_spandrel()
    images = torch.rand(1, 3, 9, 9)
    expected = lmlt_arch.load(file)(images).clamp(0, 1)
    for state in (saved()["params_ema"], safetensors.torch.load_file("m.safetensors")):
        assert gap(spandrel.ModelLoader().load_from_state_dict(state)(images), expected) < 1e-6
