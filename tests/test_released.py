"""A workspace as the first release stored it opens whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import gap, logged_steps, saved

import lmlt_arch


def test_what_the_first_release_stored_opens_and_resumes(reference, basicsr, workspace):
    stored = reference / "released" / "de14937"
    for file in (path for path in stored.rglob("*") if path.is_file()):
        copy = workspace / file.relative_to(stored)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)  # without its read-only mode

    assert "12.82" in basicsr("report")
    old = json.loads(Path("results/stored/scores.json").read_text())
    basicsr("test", "-opt", "test.yml")
    new = json.loads(Path("results/stored/scores.json").read_text())
    assert new.pop("scores")["Pairs"]["psnr"] == pytest.approx(12.8227, abs=1e-4)
    assert new == {key: value for key, value in old.items() if key != "scores"}

    images, exported = torch.rand(1, 3, 9, 9), lmlt_arch.load("stored.safetensors")
    assert not exported.variant.gelu
    assert gap(exported(images), lmlt_arch.load(new["weights"])(images)) == 0

    assert "Warning" not in basicsr("check", "-opt", "train.yml", "--auto_resume")
    assert logged_steps(basicsr("train", "-opt", "train.yml", "--auto_resume")) == [5, 6, 7, 8]
    expected, ours = torch.load("expected_step_8.pth"), saved("stored")
    for key in ("params", "params_ema"):
        assert ours[key].keys() == expected[key].keys()
        gaps = [(ours[key][name] - t.float()).abs().flatten() for name, t in expected[key].items()]
        assert torch.cat(gaps).mean() < 1e-5
