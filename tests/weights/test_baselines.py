"""Other people's networks: through spandrel, from their own arch files, and fused."""

import importlib
import os
import pickle
import sys
from pathlib import Path

import pytest
import spandrel
import torch
from helpers import gap, logged, photo, pixels_of, save_image, scores_of, scoring_file, train_file
from spandrel.architectures import RCAN, SPAN, Compact, DnCNN, SwinIR
from torch import nn

import lmlt_arch
from lmlt_arch.common.errors import UserError
from lmlt_arch.weights.cost import activations, count_parameters, multiply_adds
from lmlt_arch.weights.fusing import fused
from lmlt_arch.weights.loading import load_network

NETWORKS = {
    "span": lambda: SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=8, upscale=2, norm=False),
    "compact": lambda: Compact.Compact(num_feat=8, num_conv=2, upscale=2),
    "swinir": lambda: SwinIR.SwinIR(
        embed_dim=12,
        depths=[2],
        num_heads=[2],
        window_size=8,
        upscale=2,
        upsampler="pixelshuffledirect",
    ),
    "rcan": lambda: RCAN.RCAN(scale=2, n_resgroups=1, n_resblocks=1, n_feats=16),
    "fdncnn": lambda: DnCNN.DnCNN(in_nc=2, out_nc=1, nc=8, nb=20, act_mode="R", mode="FDnCNN"),
}


def theirs(name, key="params"):
    state = NETWORKS[name]().state_dict()
    torch.save({key: state} if key else state, f"{name}.pth")
    return f"{name}.pth"


@pytest.mark.parametrize(
    ("name", "key"), list(zip(NETWORKS, ["params", "model", "x", "net", None], strict=True))
)
def test_load_gives_what_spandrel_gives(name, key):
    descriptor = spandrel.ModelLoader().load_from_file(file := theirs(name, key))
    model = lmlt_arch.load(file)
    copied = pickle.loads(pickle.dumps(load_network(file).network))  # as `bench` hands it on
    assert model.scale == descriptor.scale
    for size in ((24, 32), (19, 37), (5, 9)):
        images = torch.rand(1, descriptor.input_channels, *size)
        expected = descriptor(images.clone())
        assert gap(model(images).clamp(0, 1), expected) < 1e-6
        assert gap(copied(images), model(images)) == 0
    assert model(images[..., :1, :2]).shape[-2:] == (model.scale, 2 * model.scale)


def test_it_is_upscaled_with_tested_taught_by_and_exported(data, basicsr):
    file = theirs("compact")
    small = data / "LR_bicubic/X2/0x2.png"
    basicsr("upscale", small, "-o", "a.png", "--weights", file)
    test = scoring_file(data, file, network_g=None, val__save_img=True)
    basicsr("test", "-opt", test)
    assert (
        gap(pixels_of("a.png") / 1, pixels_of("results/run/visualization/Held/0x2_run.png") / 1)
        == 0
    )
    assert scores_of()["parameters"] == count_parameters(NETWORKS["compact"]())
    assert "scale is 4, but" in basicsr.refuses("test", "-opt", test, "--force_yml", "scale=4")
    basicsr("export", "-opt", test, "-o", "b.safetensors")
    images = torch.rand(1, 3, 9, 9)
    assert gap(lmlt_arch.load("b.safetensors")(images), lmlt_arch.load(file)(images)) == 0

    training = train_file(data, train__losses=[{"type": "MSELoss", "teacher": file}])
    log = basicsr("train", "-opt", training)
    assert len(logged(log, "l_mse")) == 8 and "Loss [MSELoss] is created." in log
    forced = ("--force_yml", f"path:pretrain_network_g={file}")
    assert "network_g=null" in basicsr.refuses("test", "-opt", training, *forced)
    basicsr("test", "-opt", training, *forced, "network_g=null", "name=again")
    assert scores_of("again")["scores"] == scores_of()["scores"]
    assert "network_g: this key is required" in basicsr.refuses(
        "train", "-opt", training, *forced, "network_g=null"
    )


def test_a_baseline_is_spared_the_normalization_of_the_file_that_scores_it(data, basicsr):
    file = theirs("compact")
    small = data / "LR_bicubic/X2/0x2.png"
    basicsr("test", "-opt", scoring_file(data, file, network_g=None))
    basicsr("upscale", small, "-o", "a.png", "--weights", file)
    scaled = {f"datasets__{key}__mean": [0.5] for key in ("train", "val")}
    words = ("-opt", train_file(data, name="again", **scaled), "--force_yml", "network_g=null")
    words += (f"path:pretrain_network_g={file}",)
    basicsr("test", *words)
    basicsr("upscale", small, "-o", "b.png", *words)
    assert scores_of("again")["scores"] == scores_of()["scores"]
    assert (pixels_of("a.png") == pixels_of("b.png")).all()


def test_a_file_without_network_g_still_warns_and_holds_to_its_scale(data, basicsr):
    fallback = {"path__fallback_network_g": theirs("compact")}
    test = scoring_file(data, "gone.pth", network_g=None, **fallback)
    words = ("upscale", data / "LR_bicubic/X2/0x2.png", "-o", "a.png", "-opt", test)
    assert "scale is 4, but" in basicsr.refuses(*words, "--force_yml", "scale=4")
    assert "There is no file gone.pth" in basicsr(*words)


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("suffix", [".pth", ".pt", ".ckpt"])
def test_no_code_is_unpickled(suffix):
    torch.save({"params": NETWORKS["compact"]().state_dict(), "more": Runs()}, f"a{suffix}")
    with pytest.raises(UserError, match="Pickled code is never loaded"):
        lmlt_arch.load(f"a{suffix}")
    assert not Path("ran").exists()


def test_unknown_weights_and_a_missing_extra_are_explained(monkeypatch):
    torch.save(nn.Conv2d(3, 3, 1).state_dict(), "a.pth")
    with pytest.raises(UserError, match=r"(?s)Nor does spandrel recognise them.*-opt"):
        lmlt_arch.load("a.pth")
    monkeypatch.setitem(sys.modules, "spandrel", None)
    with pytest.raises(UserError, match="pip install spandrel"):
        lmlt_arch.load(theirs("compact"))


@pytest.mark.parametrize("folder", ["custom", "custom/their_paper"])
def test_a_forks_whole_archs_folder_works_unchanged(folder, custom, data, basicsr):
    archs = importlib.import_module("basicsr.archs")
    scan = "import importlib\nimportlib.import_module('basicsr.archs.paper_arch')\n"
    custom(scan, f"{folder}/__init__.py")
    custom(
        "def default_init_weights(layer): nn.init.zeros_(layer.weight)", f"{folder}/arch_util.py"
    )
    custom("@ARCH_REGISTRY.register()\nclass EDSR(nn.Module): pass", f"{folder}/edsr_arch.py")
    blocks = """
    from basicsr.archs.arch_util import default_init_weights, make_layer
    def head(scale):
        default_init_weights(layer := nn.Conv2d(3, 3 * scale**2, 3, padding=1))
        assert not layer.weight.any(), "the fork's own arch_util has to win"
        return nn.Sequential(layer, nn.PixelShuffle(scale), make_layer(nn.Identity, 1))
    """
    custom(blocks, f"{folder}/paper_blocks.py")
    network = """
    from basicsr.archs import paper_blocks
    from basicsr.archs.paper_blocks import *
    assert head is paper_blocks.head
    @ARCH_REGISTRY.register()
    class Paper(nn.Sequential):
        def __init__(self, upscale):
            super().__init__(head(upscale))
    """
    custom(network, f"{folder}/paper_arch.py")
    original = archs.arch_util
    file = train_file(data, network_g={"type": "Paper", "upscale": 2})
    basicsr("train", "-opt", file)
    assert archs.arch_util is original is sys.modules["basicsr.archs.arch_util"]
    assert "that name is taken" in basicsr.refuses(
        "check", "-opt", file, "--force_yml", "network_g:type=EDSR"
    )


def test_span_has_its_papers_151k_parameters():
    span = SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=28, upscale=4).eval()
    merged = fused(span)
    images = torch.rand(1, 3, 20, 31)
    assert (count_parameters(span), count_parameters(merged)) == (769_428, 150_688)
    assert round(multiply_adds(merged, 256, 256) / 1e9, 2) == 9.83
    assert activations(merged) == 41_680_896  # what NTIRE's script counts
    assert gap(merged(images), span(images).detach()) < 1e-5


def test_ecbsr_is_counted_as_one_convolution_for_each_block():
    from basicsr.archs.ecbsr_arch import ECBSR

    merged = fused(ECBSR(3, 3, 1, 8, True, "relu", 2).eval())
    plain = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 12, 3))
    assert count_parameters(merged) == count_parameters(plain)
    assert activations(merged) == (8 + 8 + 12) * 256**2


def test_a_network_that_routes_by_its_values_is_counted():
    class Routing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) if x.mean() > 0 else x

    assert multiply_adds(Routing(3, 3, 1), 4, 5) == 9 * 20


BRANCHED = """
class Block(nn.Module):
    def __init__(self, error):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 1)
        self.error = error

    def forward(self, x):
        return self.wide(x) + (self.narrow(x) if hasattr(self, "narrow") else self.error)

    def switch_to_deploy(self):
        self.wide.weight.data[:, :, 1:2, 1:2] += self.narrow.weight
        self.wide.bias.data += self.narrow.bias
        del self.narrow

@ARCH_REGISTRY.register()
class Branched(nn.Sequential):
    def __init__(self, error=0.0):
        super().__init__(Block(error), Block(error), nn.Upsample(scale_factor=2))

    def fuse_model(self):
        self[0].switch_to_deploy()
"""


@pytest.mark.parametrize(("error", "parameters"), [(0.0, 168), (0.1, 192)])
def test_a_switch_is_used_only_if_it_keeps_the_output(error, parameters, custom, data, basicsr):
    custom(BRANCHED)
    file = train_file(data, steps=1, network_g={"type": "Branched", "error": error})
    basicsr("train", "-opt", file)
    text = basicsr("test", "-opt", file)
    assert scores_of()["parameters"] == parameters
    assert ("is not fused, since its output would change" in text) == bool(error)
    assert f" {parameters} " in basicsr("profile", "-opt", file, "--size", "8x8", "--rounds", 1)
    assert count_parameters(lmlt_arch.load("experiments/run/models/net_g_1.pth")) == 192


@pytest.mark.slow
def test_span_exports_fused(basicsr):
    import onnx

    assert "agrees within" in basicsr("export", "--weights", theirs("span"), "-o", "a.onnx")
    assert sum(node.op_type == "Conv" for node in onnx.load("a.onnx").graph.node) == 22


def test_a_forward_that_would_crash_the_exporter_is_refused(custom, data, basicsr):
    custom("""
    @ARCH_REGISTRY.register()
    class Rewriting(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(3, 12, 1), nn.PixelShuffle(2))

        def forward(self, x):
            self[0].weight.data = self[0].weight.data.clamp(-1, 1)
            return super().forward(x)
    """)
    file = train_file(data, steps=1, network_g={"type": "Rewriting"})
    basicsr("train", "-opt", file)
    assert "switch_to_deploy()" in basicsr.refuses("export", "-opt", file, "-o", "a.onnx")
    assert not Path("a.onnx").exists()


def test_a_forks_name_for_our_network_is_ours(data, basicsr):
    network = {"type": "LMLTPlugin", "dim": 8, "n_blocks": 1, "upscaling_factor": 2}
    Path("experiments/run/models").mkdir(parents=True)
    file = train_file(data, "experiments/run/a.yml", network_g=network)
    weights = "experiments/run/models/net_g_8.pth"
    torch.save({"params": lmlt_arch.LMLT(8, 1, scale=2).state_dict()}, weights)
    save_image(photo(9, 9), "in.png")
    for name, words in (("a", ()), ("b", ("-opt", file))):
        text = basicsr("upscale", "in.png", "-o", f"{name}.png", "--weights", weights, *words)
        assert "Warning" not in text and "own forward" not in text
    assert (pixels_of("a.png") == pixels_of("b.png")).all()
