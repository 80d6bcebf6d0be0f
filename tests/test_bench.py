"""That the benchmark runs and reports. How fast anything is, only the benchmark says."""

import json
from pathlib import Path

import pytest
from helpers import checkpoint, train_file

from lmlt_arch import LMLT, ESCANet
from lmlt_arch.analysis.bench import contest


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


def test_the_figures_are_medians_spreads_and_their_time_over_ours(basicsr, monkeypatch):
    times = {"lmlt-arch": [2.0, 9.0, 1.0], "plain": [6.0, 7.0, 8.0], "limit": [1.0]}
    monkeypatch.setattr(contest, "alternate", lambda *_: times)
    table = rows(basicsr, LMLT(8, 1), "--size", "9x9", "--no-memory", "--against", "plain")
    assert (table["lmlt-arch"]["seconds"], table["lmlt-arch"]["spread"]) == (2, 4)
    assert (table["plain"]["seconds"], table["plain"]["ratio"]) == (7, 3.5)


def test_memory_includes_the_output(basicsr):
    table = rows(basicsr, LMLT(8, 1), "--size", "400x300", "--against")
    assert table["lmlt-arch"]["peak_bytes"] >= 1600 * 1200 * 3 * 4


def test_the_training_step_and_the_loader(data, basicsr):
    assert set(rows(basicsr, ESCANet(8, 1), "--train")) == {"lmlt-arch", "plain"}
    text = basicsr("bench", "--loader", train_file(data), "--json", "b.json")
    rate = json.loads(Path("b.json").read_text())["patches_per_second"]
    assert rate > 0 and f"{rate:,.0f} patches a second" in text
    assert "Did you mean LMLT_Tiny_x4?" in basicsr.refuses("bench", "--model", "LMLT_Tinyx4")
