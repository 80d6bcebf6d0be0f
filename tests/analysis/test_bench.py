"""That the benchmark runs and reports. How fast anything is, only the benchmark says."""

import json
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, train_file

from lmlt_arch import LMLT, ESCANet
from lmlt_arch.analysis.bench import networks, peers, recipe
from lmlt_arch.config.schema import Component
from lmlt_arch.engine.cpu import training
from lmlt_arch.training import Request
from lmlt_arch.training.plan import planned


def rows(basicsr, network, *flags):
    basicsr("bench", "--weights", checkpoint(network), "--rounds", 2, "--json", "b.json", *flags)
    (cell,) = json.loads(Path("b.json").read_text())["cells"]
    assert not cell["skipped"]
    return cell["rows"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_the_real_peers_compute_the_same_network(kind, basicsr):
    runtimes = ["openvino", "onnxruntime"]
    flags = ["--size", "30x21", "--no-memory", "--against", "plain", "swinir-light", *runtimes]
    table = rows(basicsr, kind(8, 1), *flags)
    assert set(table) == {"lmlt-arch", "plain", "swinir-light", "limit", *runtimes}
    assert all(table[name]["difference"] < 1e-4 for name in ("lmlt-arch", *runtimes))


@pytest.mark.slow
@pytest.mark.parametrize("faster", [peers.PLAIN_FORM, peers.EXPORTED_FORM])
def test_a_runtime_is_timed_on_its_faster_form(faster, basicsr, monkeypatch):
    def times(runners, *_):
        assert sum("openvino" in name for name in runners) == 2
        return {name: [3.0 if name.endswith(faster) else 6.0] for name in runners}

    monkeypatch.setattr(networks, "alternate", times)
    flags = ["--size", "30x21", "--no-memory", "--against", "plain", "openvino"]
    row = rows(basicsr, LMLT(8, 1), *flags)["openvino"]
    assert (row["form"], row["ratio"]) == (faster, 0.5) and row["difference"] < 1e-4


def test_the_figures_are_medians_spreads_and_their_time_over_ours(basicsr, monkeypatch):
    times = {"lmlt-arch": [2.0, 9.0, 1.0], "plain": [6.0, 7.0, 8.0], "limit": [1.0]}
    monkeypatch.setattr(networks, "alternate", lambda *_: times)
    table = rows(basicsr, LMLT(8, 1), "--size", "9x9", "--no-memory", "--against", "plain")
    assert (table["lmlt-arch"]["seconds"], table["lmlt-arch"]["spread"]) == (2, 4)
    assert (table["plain"]["seconds"], table["plain"]["ratio"]) == (7, 3.5)


@pytest.mark.slow
def test_memory_includes_the_output(basicsr):
    table = rows(basicsr, LMLT(8, 1), "--size", "400x300", "--against")
    assert table["lmlt-arch"]["peak_bytes"] >= 1600 * 1200 * 3 * 4


def test_the_training_step_and_the_loader(data, basicsr):
    assert set(rows(basicsr, ESCANet(8, 1), "--train")) == {"lmlt-arch", "plain"}
    text = basicsr("bench", "--loader", train_file(data), "--json", "b.json", "--force")
    report = json.loads(Path("b.json").read_text())
    rate = report["patches_per_second"]
    assert rate > 0 and f"{rate:,.0f} patches a second" in text
    assert f"{rate / report['decodes_per_second']:,.1f} times" in text
    assert "Did you mean LMLT_Tiny_x4?" in basicsr.refuses("bench", "--model", "LMLT_Tinyx4")


@pytest.fixture
def in_this_process(monkeypatch):
    """Fresh ones take seconds each. `test_memory_includes_the_output` starts one."""
    monkeypatch.setattr(recipe, "in_fresh_process", lambda work, *arguments: work(*arguments))


LEVELS = {"network_g": {"type": "LMLT", "dim": 8, "n_blocks": 1, "scale": 2}}
EAGER = ("--rounds", 1, "--json", "b.json", "--force_yml", "train:compile=false")


def test_a_recipes_winner_is_the_fastest_and_its_options_train(data, basicsr, in_this_process):
    file = train_file(data, **LEVELS)
    text = basicsr("bench", "--train", "-opt", file, *EAGER)
    report = json.loads(Path("b.json").read_text())
    plain, *ways = report["ways"]
    tried = [(way["options"]["precision"], way["options"]["kernel"]) for way in ways]
    assert tried == [("float32", "torch"), ("float32", "auto"), ("bfloat16", "torch")]
    assert plain["timing"] and ways[1]["gradient_error"] < 1e-4 < ways[2]["gradient_error"] < 0.1
    best = min(ways, key=lambda way: way["timing"]["seconds"])
    timing = best["timing"]
    assert report["winner"] == best["options"] and not Path("experiments").exists()
    assert report["hours"] == pytest.approx(
        (timing["start_seconds"] + 8 * timing["seconds"]) / 3600
    )
    (advice,) = (line for line in text.splitlines() if "--force_yml" in line)
    basicsr("train", "-opt", file, *advice.split())


def test_a_way_with_wrong_gradients_never_wins(data, basicsr, in_this_process, monkeypatch):
    right = training._weight_gradient
    monkeypatch.setattr(training, "_weight_gradient", lambda *arguments: 1.1 * right(*arguments))
    command = ("bench", "--train", "-opt", train_file(data, **LEVELS), *EAGER)
    text = basicsr.refuses(*command, "train:precision=float32", "train:kernel=auto")
    assert "Refused: Its gradients" in text and "No combination" in text
    nan = torch.full([3], torch.nan)
    ones = torch.ones(3)
    assert recipe.gradient_error({"a": ones, "b": nan}, {"a": ones, "b": ones}) == torch.inf


def test_half_precisions_wider_limit_hides_no_fault(data, basicsr, in_this_process, monkeypatch):
    right = recipe.step.reference_gradients

    def five_percent_off(*arguments):
        return {name: 1.05 * gradient for name, gradient in right(*arguments).items()}

    monkeypatch.setattr(recipe.step, "reference_gradients", five_percent_off)
    command = ("bench", "--train", "-opt", train_file(data, **LEVELS), *EAGER)
    text = basicsr.refuses(*command, "train:kernel=torch")
    assert "Refused: Its gradients are wrong in float32" in text and "No combination" in text


def test_loss_scaling_and_dropout_do_not_spoil_the_comparison(data, basicsr, in_this_process):
    file = train_file(data, network_g=LEVELS["network_g"] | {"drop_rate": 0.5})
    basicsr("bench", "--train", "-opt", file, *EAGER, "train:precision=float16")
    assert json.loads(Path("b.json").read_text())["ways"][-1]["gradient_error"] < 0.02
    assert "--train" in basicsr.refuses("bench", "-opt", file)


def test_a_gpu_is_offered_every_combination(data, monkeypatch):
    with planned(Request(Path(train_file(data, **LEVELS)))) as plan:
        plan.num_gpu = 1
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr("lmlt_arch.engine.training.unsupported_reason", lambda device: None)
    assert len({tuple(way.values()) for way in recipe.combinations(plan, ())}) == 3 * 2 * 2
    plan.options.network_g = Component(type="ESCANet", dim=8)
    assert {way["kernel"] for way in recipe.combinations(plan, ())} == {"torch"}
