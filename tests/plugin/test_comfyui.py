"""The custom node, loaded and called in the way that ComfyUI does it, without this package."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, gap, python, scrambled, tree
from spandrel.architectures.Compact import Compact

import lmlt_arch
from lmlt_arch import LMLT, ESCANet
from lmlt_arch.weights.checkpoints import encode_checkpoint

MODELS = Path("Comfy.UI/models/upscale_models")
HOST = """
import importlib.util, json, pathlib, sys
sys.modules["lmlt_arch"] = sys.modules["basicsr"] = None
import safetensors.torch, spandrel, torch

folder = pathlib.Path("Comfy.UI/custom_nodes/lmlt-arch").absolute()
name = str(folder).replace(".", "_x_")
spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
node = sys.modules[name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(node)
assert node.NODE_CLASS_MAPPINGS is not None

images = torch.load("images.pt").contiguous(memory_format=torch.channels_last)
results, errors = {}, {}
for file in pathlib.Path("Comfy.UI/models/upscale_models").iterdir():
    read = torch.load if file.suffix == ".pth" else safetensors.torch.load_file
    try:
        model = spandrel.ModelLoader().load_from_state_dict(read(file)).eval()
        results[file.name] = model(images)
        assert results[file.name].shape[-1] == model.scale * images.shape[-1]
        assert spandrel.ModelLoader().load_from_file(file)(images).equal(results[file.name])
    except (ValueError, RuntimeError) as error:
        errors[file.name] = str(error)
torch.save(results, "results.pt")
pathlib.Path("errors.json").write_text(json.dumps(errors))
"""


@pytest.fixture
def comfyui():
    Path("Comfy.UI/custom_nodes").mkdir(parents=True)
    MODELS.mkdir(parents=True)
    return Path("Comfy.UI")


def store(network, name, training=None, network_g=None):
    state = scrambled(network).state_dict()
    for file in (MODELS / f"{name}.pth", MODELS / f"{name}.safetensors"):
        file.write_bytes(encode_checkpoint(state, file, training or {}, network_g))


@pytest.mark.slow
def test_the_ordinary_loader_takes_every_kind_of_checkpoint(comfyui, basicsr, published_weights):
    basicsr("install", comfyui)
    shutil.copy(published_weights / "ESCANet_Base_x3.pth", MODELS)
    basicsr(
        "export",
        "--weights",
        "LMLT_Tiny_sharp_x2",
        "--detail",
        0.3,
        "-o",
        MODELS / "blend.safetensors",
    )
    store(LMLT(8, 1, scale=3, gelu=False, position="rpe"), "variant", network_g={"type": "LMLT"})
    store(ESCANet(8, 1, 2, layout="wide"), "scaled", {"mean": [0.5, 0.4, 0.3], "std": [0.25]})
    store(LMLT(8, 1, scale=2, in_chans=1), "grey", {"mean": [0.4]})
    store(LMLT(8, 1), "subclass", network_g={"type": "Brighter"})
    checkpoint(torch.optim.swa_utils.AveragedModel(ESCANet(8, 1, 1)), MODELS / "averaged.pth")
    checkpoint(Compact(num_feat=8, num_conv=1), MODELS / "theirs.pth")
    lacking = LMLT(8, 1).state_dict()
    del lacking["feats.0.norm1.bias"]
    torch.save(lacking, MODELS / "lacking.pth")
    images = torch.rand(1, 3, 21, 70)
    torch.save(images, "images.pt")
    python(HOST)

    errors = json.loads(Path("errors.json").read_text())
    assert errors.keys() == {"subclass.pth", "subclass.safetensors", "lacking.pth"}
    assert "Brighter" in errors["subclass.safetensors"] and "norm1.bias" in errors["lacking.pth"]
    results = torch.load("results.pt")
    assert len(results) == 16
    for name, result in results.items():
        model = lmlt_arch.load(MODELS / name)
        is_grey = name.startswith("grey")
        expected = model(images.transpose(0, 1)).transpose(0, 1) if is_grey else model(images)
        assert gap(result, expected.clamp(0, 1)) < 2e-5, name


def test_installing_is_safe_to_repeat_and_finds_the_folder(comfyui, basicsr):
    assert "Would write" in basicsr("install", comfyui, "--dry-run") and not tree(comfyui)
    assert "Restart ComfyUI" in basicsr("install", comfyui)
    assert len(list(MODELS.glob("LMLT_Tiny_*.safetensors"))) == 6
    assert "already" in basicsr("install", comfyui / "custom_nodes")
    Path("portable").mkdir()
    moved = comfyui.rename("portable/ComfyUI")
    assert "already" in basicsr("install", "portable")

    (moved / "models/upscale_models/LMLT_Tiny_sharp_x4.safetensors").write_text("mine")
    before = tree(moved)
    assert "--force" in basicsr.refuses("install", moved) and tree(moved) == before
    assert "is for forks" in basicsr.refuses("install", moved, "--network", "Mine")
