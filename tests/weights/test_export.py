from pathlib import Path

import onnxruntime
import pytest
import spandrel
import torch
from helpers import checkpoint, gap, scrambled

import lmlt_arch
from lmlt_arch import LMLT, ESCANet
from lmlt_arch.analysis.bench.peers import import_openvino
from lmlt_arch.archs.escanet_arch import CoarseGrid
from lmlt_arch.families.escanet.export import IndexedGrid
from lmlt_arch.weights import export


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LMLT_Tiny_x4", "ESCANet_Base_x3"])
def test_the_published_weights_export_within_tolerance(name, reference, basicsr):
    weights = reference / "weights" / f"{name}.pth"
    assert "agrees within" in basicsr("export", "--weights", weights, "-o", "m.onnx")
    hold_both_runtimes_to(weights)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_one_onnx_file_runs_any_size_in_both_runtimes(kind, basicsr, workspace):
    weights = checkpoint(scrambled(kind(8, 1)))
    assert "agrees within" in basicsr("export", "--weights", weights, "-o", "m.onnx")
    assert {path.name for path in workspace.iterdir()} == {"m.onnx", weights}
    assert b"site-packages" not in Path("m.onnx").read_bytes()
    hold_both_runtimes_to(weights)


def hold_both_runtimes_to(weights):
    session = onnxruntime.InferenceSession("m.onnx")
    compiled = (
        import_openvino().Core().compile_model("m.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    )
    for shape in ((1, 3, 1, 2), (2, 3, 31, 67), (1, 3, 82, 15), (1, 3, 64, 64)):
        images = 0.4 + 0.2 * torch.rand(shape)
        expected = lmlt_arch.load(weights)(images)
        assert gap(session.run(None, {"input": images.numpy()})[0], expected) < 1e-4
        assert gap(compiled(images.numpy())[0], expected) < 1e-4


def test_the_exported_grid_follows_pytorchs_index_rules_at_every_size():
    for side in (*range(1, 700), 1081, 2161, 4033):
        x = torch.rand(1, 1, side, 9)
        coarse = CoarseGrid().pool(x)
        assert torch.equal(IndexedGrid().pool(x), coarse)
        assert torch.equal(IndexedGrid().resize(coarse, x), CoarseGrid().resize(coarse, x))


@pytest.mark.slow
def test_an_export_that_differs_is_not_written(basicsr, monkeypatch):
    monkeypatch.setattr(IndexedGrid, "resize", lambda _, coarse, like: like[:, :4] * 0)
    weights = checkpoint(scrambled(ESCANet(8, 1)))
    assert "differs" in basicsr.refuses("export", "--weights", weights, "-o", "m.onnx")
    assert not Path("m.onnx").exists()
    assert ".safetensors" in basicsr.refuses("export", "--weights", weights, "-o", "m.pt")


@pytest.mark.slow
def test_an_exporter_that_fixes_the_size_gives_a_message(basicsr, monkeypatch):
    """As torch 2.6 does."""
    to_onnx = export.to_onnx
    monkeypatch.setattr(export, "to_onnx", lambda *args, dynamic: to_onnx(*args, dynamic=False))
    text = basicsr.refuses("export", "--weights", checkpoint(LMLT(8, 1)), "-o", "m.onnx")
    assert "newer torch" in text and not Path("m.onnx").exists()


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
