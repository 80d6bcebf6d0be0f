"""Workspaces as the releases stored them open whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import REPOSITORY, gap, logged_steps, saved, scores_of

import lmlt_arch


def copy_workspace_of(commit):
    shutil.copytree(REPOSITORY / "tests/released" / commit, ".", dirs_exist_ok=True)


def check_weights(name, file):
    expected = torch.load(file)
    ours = saved(name)
    for key in expected.keys() & {"params", "params_ema"}:
        assert ours[key].keys() == expected[key].keys()
        gaps = [(ours[key][name] - t.float()).abs().flatten() for name, t in expected[key].items()]
        assert torch.cat(gaps).mean() < 1e-5


def test_what_the_first_release_stored_opens_and_resumes(basicsr):
    copy_workspace_of("de14937")
    assert "12.82" in basicsr("report")
    old = json.loads(Path("results/stored/scores.json").read_text())
    basicsr("test", "-opt", "test.yml")
    new = json.loads(Path("results/stored/scores.json").read_text())
    assert new.pop("scores")["Pairs"]["psnr"] == pytest.approx(12.8227, abs=1e-4)
    assert new == {key: value for key, value in old.items() if key != "scores"}

    images = torch.rand(1, 3, 9, 9)
    exported = lmlt_arch.load("stored.safetensors")
    assert not exported.variant.gelu
    assert gap(exported(images), lmlt_arch.load(new["weights"])(images)) == 0

    assert "Warning" not in basicsr("check", "-opt", "train.yml", "--auto_resume")
    assert logged_steps(basicsr("train", "-opt", "train.yml", "--auto_resume")) == [5, 6, 7, 8]
    check_weights("stored", "expected_step_8.pth")


@pytest.mark.parametrize(("name", "psnr"), [("photo", 6.0330), ("grey", 8.9008)])
def test_what_891f917_stored_opens_and_resumes(name, psnr, basicsr):
    copy_workspace_of("891f917")
    assert f"{psnr:.2f}" in basicsr("report")
    basicsr("test", "-opt", f"{name}.yml")
    (score,) = scores_of(name)["scores"].values()
    assert score["psnr"] == pytest.approx(psnr, abs=1e-4)
    assert scores_of(name)["unfinished"] == {"iter": 4, "total_iter": 8}
    images = torch.rand(1, 1, 9, 9)
    stored = ("grey.safetensors", "experiments/grey/models/net_g_4.pth")
    assert gap(*(lmlt_arch.load(file)(images) for file in stored)) == 0

    resume = ("-opt", f"{name}.yml", "--auto_resume")
    edits = ("manual_seed=1", "train:ema_decay=0.5", "datasets:train:batch_size_per_gpu=1")
    text = basicsr.refuses("train", *resume, "--force_yml", *edits)
    assert all(key in text for key in ("manual_seed", "train.ema_decay", "total batch was 2"))
    assert "Warning" not in basicsr("check", *resume)
    assert logged_steps(basicsr("train", *resume)) == [5, 6, 7, 8]
    # SOAP's eigenvectors are not unique, and another LAPACK picks others.
    has_the_same_lapack = torch.__version__.startswith("2.14") and torch.backends.mkl.is_available()
    if name == "photo" and not has_the_same_lapack:
        pytest.skip("The run resumed, but its expected weights hold only for torch 2.14 with MKL")
    check_weights(name, f"expected_{name}_step_8.pth")


def test_what_4f19602_stored_opens_and_resumes(basicsr):
    copy_workspace_of("4f19602")
    assert "6.96" in basicsr("report")
    old = scores_of("staged")
    basicsr("test", "-opt", "staged.yml")
    assert scores_of("staged")["scores"]["Pairs"]["psnr"] == pytest.approx(6.9615, abs=1e-4)
    assert scores_of("staged")["experiment"] == old["experiment"]

    resume = ("-opt", "staged.yml", "--auto_resume", "--force_yml")
    other_start = "path:pretrain_network_g=expected_step_8.pth"
    assert "path.pretrain_network_g" in basicsr.refuses("train", *resume, other_start)
    same = ("train:losses:1:teacher=./teacher.pth", "train:optim_g:eps=1e-8")
    assert "Warning" not in basicsr("check", *resume, *same)
    Path("start.pth").unlink()
    assert logged_steps(basicsr("train", *resume, "logger:save_checkpoint_freq=2")) == [5, 6, 7, 8]
    check_weights("staged", "expected_step_8.pth")
    experiment = saved("staged", 4)["training"]["experiment"]
    assert saved("staged")["training"]["experiment"] == experiment
    Path("experiments/staged/training_states/8.state").unlink()
    assert logged_steps(basicsr("train", *resume[:-1])) == [7, 8]
    assert saved("staged")["training"]["experiment"] == experiment
