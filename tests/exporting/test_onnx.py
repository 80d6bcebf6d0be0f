import random
from pathlib import Path

import onnx
import pytest
import runtimes
import torch
from export_table import psnr, read, rounding_every_result
from helpers import checkpoint, gap, scrambled

import lmlt_arch
from lmlt_arch import LMLT, ESCANet
from lmlt_arch.archs.escanet_arch import CoarseGrid
from lmlt_arch.exporting import onnx_export
from lmlt_arch.exporting.onnx_writing import write_model
from lmlt_arch.families.escanet import onnx_form
from lmlt_arch.families.escanet.indexed_grid import IndexedGrid
from lmlt_arch.families.onnx_graph import Value
from lmlt_arch.recipes.table import RECIPES
from lmlt_arch.weights.building import build_network

MODEL = Path("m.onnx")
# Look a new one up in TensorRT's list first: docs/operators.md in onnx/onnx-tensorrt.
IN_TENSORRT = """
Abs Add Cast Concat Conv DepthToSpace Div Erf Gather LayerNormalization Less MatMul MaxPool Mul Pow
Range ReduceMean Reshape Shape Sigmoid Slice Softmax Split Sub Tile Transpose Where
"""
ABLATIONS = [
    name for name in RECIPES if name.count("_") > 2 and not name.split("_")[2].startswith("dim")
]
SIDES = (*range(1, 700), 1081, 2161, 4033, 13_624, 39_427)


def written(basicsr, weights, *flags):
    text = basicsr("export", "--weights", weights, "-o", MODEL, "--force", *flags)
    assert "agrees within" in text and "Tracing" not in text
    return onnx.load(MODEL)


def worst_gap(run, network, shapes):
    inputs = [0.4 + 0.2 * torch.rand(shape) for shape in shapes]
    outputs = run(MODEL, [images.numpy() for images in inputs])
    return max(gap(output, network(images)) for output, images in zip(outputs, inputs, strict=True))


def declared(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LMLT_Tiny_x4", "ESCANet_Base_x3"])
def test_the_published_weights_run_in_both_runtimes(name, published_weights, basicsr):
    weights = published_weights / f"{name}.pth"
    assert len(written(basicsr, weights).graph.node) <= 900
    shapes = ((1, 3, 1, 2), (2, 3, 31, 67), (1, 3, 82, 15), (1, 3, 64, 64))
    for run in (runtimes.onnx_runtime, runtimes.openvino):
        assert worst_gap(run, lmlt_arch.load(weights), shapes) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LMLT_Tiny_x2", "ESCANet_Base_x3"])
def test_float16_loses_under_a_hundredth_of_a_decibel(name, published_weights, benchmarks, basicsr):
    weights = published_weights / f"{name}.pth"
    set5 = benchmarks / "Set5"
    graph = written(basicsr, weights, "--precision", "float16").graph
    network = lmlt_arch.load(weights)
    half = [w for w in graph.initializer if w.data_type == onnx.TensorProto.FLOAT16]
    assert sum(w.ByteSize() for w in half) > 0.6 * sum(w.ByteSize() for w in graph.initializer)

    inputs = read(set5 / f"LR_bicubic/X{network.scale}")
    gts = read(set5 / "HR")
    exact = psnr([network(torch.from_numpy(x)).numpy() for x in inputs], gts, network.scale)
    assert abs(psnr(rounding_every_result(MODEL, inputs), gts, network.scale) - exact) < 0.01


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_file_keeps_to_what_other_runtimes_take(kind, precision, basicsr, workspace):
    model = written(basicsr, checkpoint(scrambled(kind(8, 1, scale=3))), "--precision", precision)
    assert {path.name for path in workspace.iterdir()} == {"m.onnx", "net.pth"}
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, model.opset_import[0].version) == (9, 17)
    assert {node.op_type for node in model.graph.node} <= set(IN_TENSORRT.split())
    assert declared(model.graph.input[0]) == ["batch", 3, "height", "width"]
    assert declared(model.graph.output[0]) == ["batch", 3, "3*height", "3*width"]

    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    assert len(values) == sum(len(node.output) for node in model.graph.node) - 1
    assert all(value.type.tensor_type.HasField("shape") for value in values)
    ranks = [len(declared(value)) for value in values]
    assert max(ranks + [len(weight.dims) for weight in model.graph.initializer]) == 4


@pytest.mark.parametrize("name", ABLATIONS)
@pytest.mark.slow
def test_every_ablation_has_its_graph(name, basicsr):
    network = scrambled(build_network(RECIPES[name].network_g | {"n_blocks": 1}))
    written(basicsr, checkpoint(network))
    assert worst_gap(runtimes.onnx_runtime, network, [(2, 3, 70, 20)]) < 1e-5


@pytest.mark.parametrize("seed", range(8))
def test_random_networks_run_at_random_sizes(seed, basicsr):
    pick = random.Random(seed)
    channels = 1 if seed % 3 == 0 else 3
    sizes = {"dim": pick.choice([8, 24]), "n_blocks": 2, "in_chans": channels}
    sizes["scale"] = pick.randint(1, 4)
    if seed % 2:
        network = LMLT(**sizes, heads=pick.choice([1, 2]), position=pick.choice(["lepe", "rpe"]))
    else:
        network = ESCANet(**sizes, layout=["split", "wide"][seed // 4], layer_norm=seed % 4 == 0)
    for name, weight in network.named_parameters():
        if name.endswith("relative_bias"):
            weight.data.normal_()
    written(basicsr, checkpoint(scrambled(network)))
    shapes = [
        (pick.randint(1, 2), channels, pick.randint(1, most), pick.randint(1, 200))
        for most in (3, 9, 40, 140)
    ]
    for run in (runtimes.onnx_runtime, runtimes.openvino):
        assert worst_gap(run, network, shapes) < 1e-5


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_mean_std_and_a_fixed_size_are_in_the_file(kind, basicsr):
    training = {"mean": [0.2, 0.4, 0.6], "std": [0.5]}
    torch.save({"params": scrambled(kind(8, 1)).state_dict(), "training": training}, "net.pth")
    graph = written(basicsr, "net.pth", "--size", "70x9").graph
    assert [declared(graph.input[0]), declared(graph.output[0])] == [[1, 3, 9, 70], [1, 3, 36, 280]]
    assert worst_gap(runtimes.onnx_runtime, lmlt_arch.load("net.pth"), [(1, 3, 9, 70)]) < 1e-5


@pytest.mark.parametrize("run", [runtimes.onnx_runtime, runtimes.openvino])
def test_the_written_grid_follows_pytorchs_index_rules_at_every_size(run):
    images = Value("Input", torch.float32)
    grid = CoarseGrid()
    output = onnx_form._resize(onnx_form._pool(images.channels_last(), images), images)
    model = write_model(images, output.channels_first())
    model.ir_version = onnx_export.IR_VERSION
    onnx_export._declare(model.graph.input[0], 1, 1, "height", "width")
    onnx.save(model, MODEL)
    inputs = [torch.rand(1, 1, *size) for side in SIDES for size in ((side, 17), (17, side))]
    for x, output in zip(inputs, run(MODEL, [x.numpy() for x in inputs]), strict=True):
        assert gap(output, grid.resize(grid.pool(x), x)) == 0, x.shape


def test_the_traced_grid_follows_pytorchs_index_rules_at_every_size():
    for side in SIDES:
        x = torch.rand(1, 1, side, 9)
        coarse = CoarseGrid().pool(x)
        assert torch.equal(IndexedGrid().pool(x), coarse)
        assert torch.equal(IndexedGrid().resize(coarse, x), CoarseGrid().resize(coarse, x))


@pytest.fixture
def clamping(monkeypatch):
    """Edits both networks, as a researcher might in their arch files."""
    for kind in (LMLT, ESCANet):
        usual = kind.forward
        monkeypatch.setattr(
            kind, "forward", lambda self, x, usual=usual: usual(self, x).clamp(0, 1)
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_an_edited_network_is_traced_for_any_size(kind, clamping, basicsr):
    network = scrambled(kind(8, 1))
    command = ("export", "--weights", checkpoint(network), "-o", MODEL)
    assert "Leave out --precision" in basicsr.refuses(*command, "--precision", "float16")
    assert "Tracing" in basicsr(*command) and b"site-packages" not in MODEL.read_bytes()
    model = onnx.load(MODEL)
    assert model.ir_version == 9
    assert declared(model.graph.output[0]) == ["batch", 3, "4*height", "4*width"]
    for run in (runtimes.onnx_runtime, runtimes.openvino):
        assert worst_gap(run, network, [(1, 3, 1, 2), (2, 3, 31, 67), (1, 3, 164, 244)]) < 1e-5


@pytest.mark.slow
def test_an_export_that_differs_is_not_written(clamping, basicsr, monkeypatch):
    monkeypatch.setattr(IndexedGrid, "resize", lambda _, coarse, like: like[:, :4] * 0)
    weights = checkpoint(scrambled(ESCANet(8, 1)))
    assert "differs" in basicsr.refuses("export", "--weights", weights, "-o", MODEL)
    assert not MODEL.exists()


def test_weights_that_overflow_float16_are_not_written_in_it(basicsr):
    network = scrambled(ESCANet(8, 1, layer_norm=False, cem=False))
    network.head.weight.mul_(1e6)
    network.tail[0].weight.mul_(1e-6)
    command = ("export", "--weights", checkpoint(network), "-o", MODEL)
    assert "differs" in basicsr.refuses(*command, "--precision", "float16")
    assert not MODEL.exists()


@pytest.mark.slow
def test_an_exporter_that_fixes_the_size_gives_a_message(clamping, basicsr, monkeypatch):
    """As torch 2.6 does."""
    trace = onnx_export.trace_model
    monkeypatch.setattr(onnx_export, "trace_model", lambda *args, dynamic: trace(*args, False))
    text = basicsr.refuses("export", "--weights", checkpoint(LMLT(8, 1)), "-o", MODEL)
    assert "newer torch" in text and not MODEL.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m.pt", ".onnx, .param or .safetensors"),
        ("m.safetensors --precision float16", "exact weights"),
        ("m.param --size 64x64", "--size is for ONNX"),
    ],
)
def test_flags_that_do_not_fit_the_format_are_refused(words, message, weights, basicsr, workspace):
    assert message in basicsr.refuses("export", "--weights", weights, "-o", *words.split())
    assert not list(workspace.iterdir())
