"""Weights run as the network that they were trained in, when resumed and in every command."""

import copy
import pickle
import shutil
import sys
from pathlib import Path

import onnxruntime
import pytest
import spandrel
import torch
from basicsr.models.base_model import BaseModel
from basicsr.utils.registry import ARCH_REGISTRY
from helpers import (
    gap,
    logged,
    need_triton,
    photo,
    pixels_of,
    save_image,
    saved,
    scores_of,
    scoring_file,
    scrambled,
    train_file,
    weight_gap,
)
from torch import nn
from training.test_training import EDSR, SWINIR

import lmlt_arch
from lmlt_arch import LMLT
from lmlt_arch.archs.lmlt_arch import WindowAttention
from lmlt_arch.engine.fast_path import accelerate
from lmlt_arch.engine.structure import replaced_class
from lmlt_arch.engine.training import ready_for_training
from lmlt_arch.weights.building import build_network

CODE = """
    class Mixer(nn.Conv2d):
        pass

    @ARCH_REGISTRY.register()
    class Mixed(LMLT):
        def __init__(self, dim, **settings):
            super().__init__(dim, **settings)
            for block in self.feats:
                block.ccm = Mixer(dim, dim, 5, padding=2)

    @ARCH_REGISTRY.register()
    class Skipping(LMLT):
        def __init__(self, share=1.0, n_block_groups=1, **settings):
            super().__init__(**settings)
            self.share = share

        def forward(self, x):
            return super().forward(x) + self.share * nn.functional.interpolate(x, scale_factor=2)

    @ARCH_REGISTRY.register()
    class Halving(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = 0.1
            self.down, self.up = nn.Conv2d(3, 48, 2, 2), nn.PixelShuffle(4)

        def forward(self, x):
            return self.scale * self.up(self.down(x)) + nn.functional.interpolate(x, scale_factor=2)
"""
SIZES = {"dim": 8, "n_blocks": 1, "upscaling_factor": 2}
MIXED, SKIPPING = ({"type": name} | SIZES for name in ("Mixed", "Skipping"))
NETWORKS = [MIXED, SKIPPING | {"share": 0.9}, {"type": "Halving"}, EDSR, SWINIR]
LATEST = "experiments/run/models/net_g_latest.pth"
IMAGES = torch.rand(1, 3, 16, 24)


@pytest.fixture(autouse=True)
def code(custom):
    custom(CODE)


def trained(basicsr, data, section, **changes):
    model = "SwinIRModel" if section is SWINIR else "SRModel"
    file = train_file(data, network_g=section, model_type=model, **changes)
    basicsr("train", "-opt", file)
    network = build_network(dict(section)).eval().requires_grad_(False)
    network.load_state_dict(saved()["params_ema"])
    return file, network


@pytest.mark.parametrize("section", NETWORKS, ids=lambda section: section["type"])
@pytest.mark.slow
def test_every_command_rebuilds_it_from_its_checkpoint(section, data, basicsr):
    file, network = trained(basicsr, data, section, datasets__val=None)
    unbroken = saved()
    name = section["type"]
    assert unbroken["network_g"] == section
    Path("experiments/run/training_states/8.state").unlink()
    assert "Warning" not in basicsr("check", "-opt", file, "--auto_resume")
    basicsr("train", "-opt", file, "--auto_resume")
    assert weight_gap(saved(), unbroken) == 0

    basicsr("export", "--weights", LATEST, "-o", "m.safetensors")
    for weights in (LATEST, "m.safetensors"):
        model = lmlt_arch.load(weights)
        assert isinstance(model, type(network)) and gap(model(IMAGES), network(IMAGES)) < 1e-5
    assert model.state_dict().keys() == network.state_dict().keys()
    assert model(torch.rand(2, 3, 1, 7)).shape == (2, 3, 2, 14)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(copied(IMAGES[..., :9]), model(IMAGES[..., :9]))

    image = save_image(photo(24, 32), "in.png")
    basicsr("upscale", image, "-o", "out.png", "--weights", LATEST)
    right = network(torch.from_numpy(photo(24, 32) / 255).float().permute(2, 0, 1)[None])
    assert gap(pixels_of("out.png").copy(), right[0].permute(1, 2, 0).clamp(0, 1) * 255) < 0.51

    assert f"Total ({name})" in basicsr("profile", "--weights", LATEST, "--size", "9x7")
    assert "run: " in basicsr("compare", image, "--weights", LATEST, "-o", "c.svg")
    basicsr("features", image, "--weights", LATEST, "-o", "f.svg")

    upstream = BaseModel({"num_gpu": 0, "is_train": False})
    fresh = build_network(dict(section))
    upstream.load_network(fresh, LATEST, True, "params_ema")
    assert torch.equal(fresh.eval()(IMAGES), network(IMAGES))
    assert (
        spandrel.ModelLoader().load_state_dict_from_file(LATEST).keys() == unbroken["params"].keys()
    )


def test_a_subclass_with_the_same_keys_is_never_run_as_its_base(data, basicsr):
    _, network = trained(basicsr, data, SKIPPING)
    best = "experiments/run/models/net_g_best.pth"
    image = save_image(photo(9, 9), "in.png")
    lmlt_arch.register_spandrel()
    hosted = spandrel.ModelLoader().load_from_file(LATEST)
    assert gap(hosted(IMAGES), network(IMAGES).clamp(0, 1)) < 1e-5

    shutil.rmtree("custom")
    ARCH_REGISTRY._obj_map.pop("Skipping")
    del sys.modules["custom.mine"]
    commands = [("upscale", image, "-o", "o.png"), ("export", "-o", "m.onnx"), ("bench",)]
    for words in (*commands, ("profile",), ("lam", image), ("features", image), ("compare", image)):
        text = basicsr.refuses(*words, "--weights", best)
        assert "nothing is registered as Skipping" in text and "--import" in text
    with pytest.raises(ValueError, match="Skipping"):
        spandrel.ModelLoader().load_from_file(LATEST)

    as_base_class = scoring_file(data, LATEST, network_g=SKIPPING | {"type": "LMLT"})
    assert "trained as Skipping, and now runs as LMLT" in basicsr("test", "-opt", as_base_class)


def test_an_option_file_decides_and_serves_older_checkpoints(data, basicsr):
    file, network = trained(basicsr, data, SKIPPING | {"share": 0.5})
    text = basicsr("test", "-opt", scoring_file(data, LATEST, network_g=SKIPPING))
    assert "with share: 0.5, and now runs with share: 1.0" in text and scores_of()["recipe"] is None

    image = save_image(photo(9, 9), "in.png")
    basicsr("upscale", image, "-o", "right.png", "--weights", LATEST)
    torch.save({"params_ema": dict(saved()["params_ema"])}, LATEST)  # the copy has no record
    shutil.copy(LATEST, "old.pth")
    assert "pass it with -opt" in basicsr("upscale", image, "-o", "o.png", "--weights", LATEST)
    for words in (["--weights", "old.pth"], []):
        basicsr("upscale", image, "-o", "o.png", "--force", "-opt", file, *words)
        assert Path("o.png").read_bytes() == Path("right.png").read_bytes()
    keyed = ("--weights", "old.pth", "-opt", file, "--force_yml", "path:param_key_g=params")
    assert "under the key params" in basicsr.refuses("export", "-o", "new.safetensors", *keyed)
    basicsr("export", "--weights", "old.pth", "-opt", file, "-o", "new.safetensors")
    for model in (lmlt_arch.load("old.pth", opt=file), lmlt_arch.load("new.safetensors")):
        assert gap(model(IMAGES), network(IMAGES)) < 1e-5

    torch.save(build_network(dict(MIXED)).state_dict(), "mixed.pth")
    assert "-opt" in basicsr.refuses("upscale", image, "-o", "m.png", "--weights", "mixed.pth")


@pytest.mark.slow
def test_a_subclass_exports_and_is_benched_against_its_own_forward(data, basicsr):
    _, network = trained(basicsr, data, SKIPPING)
    basicsr("export", "--weights", LATEST, "-o", "m.onnx", "--size", "24x16")
    output = onnxruntime.InferenceSession("m.onnx").run(None, {"input": IMAGES.numpy()})[0]
    assert gap(output, network(IMAGES)) < 1e-4
    quick = ("--size", "9x9", "--against", "plain", "--rounds", 1, "--no-memory")
    text = basicsr("bench", "--weights", LATEST, *quick)
    ours = next(line for line in text.splitlines() if line.startswith("lmlt-arch"))
    assert "its own forward" in text and float(ours.split()[-1]) < 1e-5


@pytest.mark.slow
def test_swinir_which_fixes_its_batch_exports_for_one_image(basicsr):
    section = SWINIR | {"depths": [1]}
    network = build_network(section).eval().requires_grad_(False)
    torch.save({"params": network.state_dict(), "network_g": section}, "net.pth")
    assert "one image at a time" in basicsr("export", "--weights", "net.pth", "-o", "m.onnx")
    output = onnxruntime.InferenceSession("m.onnx").run(None, {"input": IMAGES.numpy()})[0]
    assert gap(output, network(IMAGES)) < 1e-4


def test_spandrel_runs_a_subclass_with_other_layers(data, basicsr):
    _, network = trained(basicsr, data, MIXED)
    lmlt_arch.register_spandrel()
    hosted = spandrel.ModelLoader().load_from_file(LATEST)
    assert hosted.tags == ["Mixed"] and gap(hosted(IMAGES), network(IMAGES).clamp(0, 1)) < 1e-5


def test_a_subclass_is_held_to_its_bases_arguments(data, basicsr):
    file = train_file(data, network_g=SKIPPING)
    for forced, cause in {"n_blcks=2": "Did you mean n_blocks?", "gelu=maybe": "gelu"}.items():
        assert cause in basicsr.refuses("check", "-opt", file, "--force_yml", f"network_g:{forced}")


def test_profile_names_and_draws_its_modules(data, basicsr):
    file = train_file(data, network_g=MIXED)
    assert "feats.*.ccm (Mixer)" in basicsr("profile", "-opt", file, "--size", "9x9", "-o", "m.svg")
    assert "<!-- Mixer -->" in Path("m.svg").read_text()


class Gated(LMLT):
    """More at its top level, which LMLT's own forward does not use."""

    def __init__(self):
        super().__init__(8, 1, scale=2)
        self.before = nn.Conv2d(3, 3, 1)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        self.seen = x
        return self.gain * super().forward(self.before(x))


class Halved(WindowAttention):
    def attend(self, *qkv):
        return super().attend(*qkv) / 2


def test_a_subclass_runs_its_own_forward_on_itself():
    network = scrambled(Gated())
    expected = network(IMAGES.clone())
    model = accelerate(network)
    assert model is network and "its own forward" in model.describe()
    assert torch.equal(model(IMAGES), expected) and network.seen is IMAGES


@pytest.mark.parametrize("kernel", ["auto", "triton"])
def test_its_unchanged_layers_train_on_the_kernels(kernel):
    if kernel == "triton":
        need_triton()
    network = Gated()
    network.feats[0].lhsb.mfr[0].__class__ = Halved
    fast = copy.deepcopy(network)
    ready_for_training(fast, "float32", kernel)
    swapped = [module for module in fast.modules() if type(module) is not replaced_class(module)]
    assert len(swapped) == {"auto": 4, "triton": 3}[kernel]
    if kernel == "auto":  # with a penalty on a gradient, which takes a second derivative
        for module in (network, fast):
            x = IMAGES.clone().requires_grad_()
            y = module(x)
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            (y.square().mean() + slope.square().mean()).backward()
        for ours, right in zip(fast.parameters(), network.parameters(), strict=True):
            assert gap(ours.grad, right.grad) < 1e-4 * float(right.grad.abs().max()) + 1e-7


def test_a_subclass_keeps_its_ends_in_float32(data, basicsr):
    file = train_file(data, network_g=MIXED, train__precision="bfloat16", steps=2)
    assert len(logged(basicsr("train", "-opt", file), "l_pix")) == 2
    network = build_network(dict(MIXED))
    ready_for_training(network, "bfloat16", "auto")
    with torch.autocast("cpu", torch.bfloat16):
        assert network(IMAGES).dtype == torch.float32
