"""That the benchmark runs and reports. How fast anything is, only the benchmark says."""

import json
from pathlib import Path

import pytest
from helpers import checkpoint, train_file

from lmlt_arch import LMLT, ESCANet


def rows(basicsr, network, *flags):
    basicsr("bench", "--weights", checkpoint(network), "--rounds", 2, "--json", "b.json", *flags)
    (cell,) = json.loads(Path("b.json").read_text())["cells"]
    assert not cell["skipped"]
    return cell["rows"]


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_the_real_peers_compute_the_same_network(kind, basicsr):
    peers = ["openvino", "onnxruntime"]
    flags = ["--size", "30x21", "--no-memory", "--against", "plain", "swinir-light", *peers]
    table = rows(basicsr, kind(8, 1), *flags)
    assert set(table) == {"lmlt-arch", "plain", "swinir-light", "limit", *peers}
    assert all(table[name]["difference"] < 1e-4 for name in ("lmlt-arch", *peers))
    assert table["plain"]["ratio"] == table["plain"]["seconds"] / table["lmlt-arch"]["seconds"]


def test_memory_includes_the_output(basicsr):
    table = rows(basicsr, LMLT(8, 1), "--size", "400x300", "--against")
    assert table["lmlt-arch"]["peak_bytes"] >= 1600 * 1200 * 3 * 4


def test_the_training_step_and_the_loader(data, basicsr):
    assert set(rows(basicsr, ESCANet(8, 1), "--train")) == {"lmlt-arch", "plain"}
    assert "patches a second" in basicsr("bench", "--loader", train_file(data))
    assert "Did you mean LMLT_Tiny_x4?" in basicsr.refuses("bench", "--model", "LMLT_Tinyx4")
