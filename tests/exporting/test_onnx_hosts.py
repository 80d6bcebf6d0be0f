"""The ONNX files run in chaiNNer's versions of ONNX Runtime and onnx, and in a browser."""

import re
from functools import partial

import pytest
import runtimes
from exporting.test_onnx import IN_TENSORRT, worst_gap, written
from helpers import checkpoint, process, scrambled

from lmlt_arch import LMLT, ESCANet

pytestmark = pytest.mark.slow

SHAPES = ((1, 3, 1, 2), (2, 3, 31, 67))
# chaiNNer fixes the input's size, and reads the scale off the output's inferred size.
INFER = """
import onnx
model = onnx.load("m.onnx")
for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, 3, 16, 16)):
    dim.dim_value = size
onnx.checker.check_model(model)
output = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output[0]
print(*(dim.dim_value for dim in output.type.tensor_type.shape.dim[1:]))
"""


@pytest.fixture(params=[LMLT, ESCANet])
def network(request, programs):
    programs(runtimes.OLD_PYTHON)
    network = scrambled(request.param(8, 1, scale=3))
    checkpoint(network)
    return network


@pytest.mark.parametrize(("precision", "limit"), [("float32", 1e-5), ("float16", 1e-3)])
def test_chainners_versions_run_it_and_find_its_scale(network, precision, limit, basicsr):
    written(basicsr, "net.pth", "--precision", precision)
    assert process(runtimes.OLD_PYTHON, "-c", INFER).split() == ["3", "48", "48"]
    assert worst_gap(runtimes.onnx_runtime_1_17, network, SHAPES) < limit


@pytest.mark.parametrize(
    ("provider", "bundle"),
    # Each bundle has a WebGPU back end of its own.
    [("wasm", "ort.min.mjs"), ("webgpu", "ort.min.mjs"), ("webgpu", "ort.webgpu.min.mjs")],
)
def test_a_browser_runs_it(network, provider, bundle, basicsr, programs):
    programs("chromium")
    written(basicsr, "net.pth")
    run = partial(runtimes.browser, provider=provider, bundle=bundle)
    assert worst_gap(run, network, SHAPES) < 1e-5


def test_every_operator_is_in_webgpus_list(programs):
    programs(runtimes.OLD_PYTHON)
    page = (runtimes.WEB.parent / "docs/webgpu-operators.md").read_text()
    assert set(IN_TENSORRT.split()) <= set(re.findall(r"(?m)^\| (\w+) \| ai\.onnx", page))
