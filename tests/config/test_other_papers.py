"""Option files and networks as other papers publish them."""

import importlib
from pathlib import Path

import pytest
import torch
from forked import two_ranks
from helpers import (
    checkpoint,
    logged_steps,
    pairs,
    saved,
    scores_of,
    scoring_file,
    train_file,
    tree,
)

import lmlt_arch
from lmlt_arch import ESCANet

PLAIN = """
    class Net(nn.Sequential):
        def __init__(self, width={width}):
            super().__init__(nn.Conv2d(3, width, 1), nn.Conv2d(width, 12, 1), nn.PixelShuffle(2))
"""


def with_task(data):
    return {f"test_{i}": pairs(data, f"Set{i}00") | {"task": "SR"} for i in (1, 2, 3)}


def test_all_faults_of_a_test_file_are_named_at_once_and_each_once(data, basicsr):
    sets = with_task(data)
    for section in sets.values():
        section["dataroot_lq"] = "nowhere"
    metrics = {
        "a": {"type": "calculate_psnr", "crop_border": "x", "test_y_chanel": 1},
        "b": {"type": "b"},
    }
    file = scoring_file(
        data,
        "absent.pth",
        datasets=sets,
        model_type="TheirModel",
        network_g={"type": "Theirs"},
        path__results_root="results",
        val__metrics=metrics,
        val__save_img="sometimes",
    )
    text = basicsr.refuses("test", "-opt", file)
    faults = [
        "unknown key task",
        "The same goes for test_2, test_3.",
        "add: --ignore task\n",
        "val.save_img: should be",
        "nothing is registered as TheirModel",
        "model_type=SRModel --ignore results_root\n",
        "nothing is registered as Theirs",
        "val.metrics.a: unknown key test_y_chanel",
        "val.metrics.a.crop_border: should be",
        "nothing is registered as b",
        "there is no folder nowhere",
        "there is no file absent.pth",
    ]
    assert {fault: text.count(fault) for fault in faults} == dict.fromkeys(faults, 1), text
    assert not Path("results").exists()


def test_so_are_those_of_a_training_file(data, basicsr):
    changes = {
        "network_g__dim": 7,
        "train__optim_g__type": "Adan",
        "train__scheduler__periods": [3],
        "train__pixel_opt__type": "Absent",
        "train__fft_opt__loss_wieght": 1,
        "datasets__train__batch_size_per_gpu": None,
        "datasets__val__dataroot_gt": "nowhere",
        "val__val_freq": None,
    }
    text = basicsr.refuses("train", "-opt", train_file(data, **changes))
    faults = ["even dim", "no Adan", "end at 3", "as Absent", "key loss_wieght", "batch_size or"]
    assert all(text.count(fault) == 1 for fault in [*faults, "no folder nowhere", "val_freq"]), text


@pytest.mark.parametrize(
    "changes",
    [
        {"datasets__train__batch_size_per_gpu": -1},
        {"datasets__train__gt_size": "large"},
        {"val__val_freq": None, "val__val_frequ": 4},
        {"train__optim_g": {"lr": 1}},
    ],
)
def test_what_only_follows_from_a_fault_is_not_listed(changes, data, basicsr):
    text = basicsr.refuses("check", "-opt", train_file(data, **changes))
    assert len(text.splitlines()) == 2, text


@pytest.mark.parametrize(
    ("model", "fault"), [("RealESRNetModel", "val.val_freq"), ("Absent", "registered as Absent")]
)
def test_a_model_under_a_suffix_or_no_name_hides_and_repeats_nothing(model, fault, data, basicsr):
    file = train_file(data, model_type=model, val__val_freq=None)
    assert basicsr.refuses("check", "-opt", file).count(fault) == 1


def test_an_absent_test_set_is_skipped_whatever_its_type(data, basicsr):
    absent = {"name": "Absent", "type": "TheirSet", "dataroot_gt": "nowhere"}
    file = scoring_file(data, checkpoint(ESCANet(8, 1, 2)), datasets__test_2=absent)
    assert "Skipping Absent" in basicsr("check", "-opt", file)


def test_a_file_that_fails_to_import_is_shown_once(custom, data, basicsr):
    custom("import absent_library")
    file = train_file(data, network_g={"type": "Net"}, train__pixel_opt={"type": "Mine"})
    assert basicsr.refuses("check", "-opt", file).count("No module named") == 1


def test_ignored_keys_are_left_out_only_where_they_are_unknown(data, basicsr):
    weights = checkpoint(ESCANet(8, 1, 2))
    file = scoring_file(data, weights, datasets=with_task(data), val__use_chop=True)
    assert "key use_chop" in basicsr.refuses("test", "-opt", file, "--ignore", "task")
    basicsr("test", "-opt", file, "--ignore", "task", "use_chop", "dim", "crop_border")
    assert len(scores_of()["scores"]) == 3 and scores_of()["network_g"]["dim"] == 8


def test_a_run_with_ignored_keys_resumes(data, basicsr):
    file = train_file(data, datasets__train__task="SR")
    basicsr("train", "-opt", file, "--ignore", "task", "--force_yml", "train:total_iter=4")
    log = basicsr("train", "-opt", file, "--ignore", "task", "other", "--auto_resume")
    assert logged_steps(log) == [5, 6, 7, 8]


def test_a_network_needs_no_decorator(custom, data, basicsr):
    custom(PLAIN.format(width=4))
    custom("import absent_library", "custom/another_team.py")
    log = basicsr("train", "-opt", train_file(data, steps=1, network_g={"type": "Net"}))
    assert log.count("skipping custom") == 1 and "absent_library" in log
    assert saved()["network_g"] == {"type": "Net"}


def test_a_program_loads_it_once_it_has_imported_the_file(custom, monkeypatch):
    custom(PLAIN.format(width=4))
    monkeypatch.syspath_prepend(".")
    network = importlib.import_module("custom.mine").Net()
    torch.save({"params": network.state_dict(), "network_g": {"type": "Net"}}, "net.pth")
    assert type(lmlt_arch.load("net.pth")) is type(network)


def test_a_name_that_several_files_define_is_told_apart_by_the_file(custom, data, basicsr):
    custom(PLAIN.format(width=4), "custom/teams/first.py")
    custom(PLAIN.format(width=5), "custom/teams/second.py")
    custom("from torch.nn import Identity", "custom/library.py")
    text = basicsr.refuses("check", "-opt", train_file(data, network_g={"type": "Net"}))
    assert "teams.first.Net, teams.second.Net" in text
    basicsr("train", "-opt", train_file(data, steps=1, network_g={"type": "second.Net"}))
    assert len(saved()["params"]["0.weight"]) == 5
    text = basicsr.refuses("check", "-opt", train_file(data, network_g={"type": "Identity"}))
    assert "nothing is registered" in text


def test_the_file_also_tells_it_from_a_built_in_network(custom, data, basicsr):
    custom(PLAIN.format(width=4).replace("Net", "ESCANet"))
    basicsr("train", "-opt", train_file(data, steps=1, network_g={"type": "mine.ESCANet"}))
    assert isinstance(
        lmlt_arch.load("experiments/run/models/net_g_latest.pth"), torch.nn.Sequential
    )


def two_test_files(data):
    weights = [checkpoint(ESCANet(8, 1, 2), f"{name}.pth") for name in "ab"]
    return [scoring_file(data, file, f"{file[0]}.yml", name=file[0]) for file in weights]


def test_several_files_are_tested_as_each_would_be_alone(data, basicsr):
    first, second = two_test_files(data)
    text = basicsr.refuses("test", "-opt", first, "absent.yml", "-opt", second)
    assert "1 of 3 files failed: absent.yml" in text
    together = scores_of("b")
    assert together["scores"] != scores_of("a")["scores"]
    assert "b.pth" not in next(Path("results/a").glob("*.log")).read_text()
    basicsr("test", "-opt", second)
    assert scores_of("b") == together

    before = tree("results")
    text = basicsr.refuses("test", "-opt", first, second, "--force_yml", "name=same")
    assert "both named same" in text and tree("results") == before


@pytest.mark.slow
def test_several_files_are_tested_under_a_launcher_too(data):
    first, second = two_ranks("test", "-opt", *two_test_files(data))
    with first, second:
        texts = first.finish(), second.finish()
    assert (first.returncode, second.returncode) == (0, 0), texts
    assert scores_of("a")["scores"] != scores_of("b")["scores"]
