"""What `train.precision: auto` comes to on each kind of device."""

from pathlib import Path

import pytest
import torch
from helpers import REPOSITORY, saved, train_file, weight_gap
from torch.nn import functional as F

from lmlt_arch.config.option_file import read_option_file
from lmlt_arch.engine import half_precision
from lmlt_arch.training import speed_ups

AUTO = {"train__precision": "auto", "steps": 2, "datasets__val": None}
GPUS = {  # the compute capability, and the time of a convolution in float16 over float32's
    "RTX 3060": ((8, 6), None, "bfloat16"),
    "T4": ((7, 5), 0.3, "float16"),
    "GTX 1660": ((7, 5), 2.0, "float32"),
}


@pytest.mark.parametrize(("capability", "ratio", "expected"), GPUS.values(), ids=GPUS)
def test_a_gpu_gets_the_half_precision_that_it_has(capability, ratio, expected, monkeypatch):
    def race(contenders, *_):
        return [ratio if call().dtype == torch.float16 else 1 for call in contenders]

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch, "full", lambda shape, _, device, dtype: meta(shape, dtype))
    monkeypatch.setattr(half_precision, "race", race)
    monkeypatch.setattr(
        half_precision, "is_float16_faster", half_precision.is_float16_faster.__wrapped__
    )
    assert half_precision.training_precision(torch.device("cuda")) == expected


def meta(shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_the_photo_recipes_leave_it_to_the_device():
    files = list(REPOSITORY.glob("options/train_*_photo_*.yml"))
    assert [read_option_file(file, ())["train"]["precision"] for file in files] == ["auto"] * 4


def pretend(precision, monkeypatch):
    monkeypatch.setattr(speed_ups, "training_precision", lambda _: precision)


def test_a_run_says_what_it_took_and_resumes_on_another_kind_of_device(data, basicsr, monkeypatch):
    file = train_file(data, train__scheduler__periods=[8], **AUTO)
    log = basicsr("train", "-opt", file)
    assert "auto takes float32" in log and "runs in float32" in log
    for end, precision in ((4, "float16"), (6, "bfloat16"), (8, "float16")):
        pretend(precision, monkeypatch)
        longer = ["--auto_resume", "--force_yml", f"train:total_iter={end}"]
        log = basicsr("train", "-opt", file, *longer)
        assert f"auto takes {precision}" in log and f"runs in {precision}" in log
        assert f"iter: {end - 2}." in log and saved(step=end)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_nan_in_float16_sends_auto_to_float32(direction, data, basicsr, monkeypatch):
    def faulty(*arguments, convolve=F.conv2d, **settings):
        output = convolve(*arguments, **settings)
        if output.dtype == torch.float16 and direction == "forward":
            return output * torch.nan
        if output.dtype == torch.float16 and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.nan)
        return output

    file = train_file(data, **AUTO)
    basicsr("train", "-opt", file, "--force_yml", "name=full", "train:precision=float32")
    pretend("float16", monkeypatch)
    monkeypatch.setattr(F, "conv2d", faulty)
    log = basicsr("train", "-opt", file)
    assert "auto falls back to float32, since the losses or gradients are not finite" in log
    assert "takes float16" not in log and weight_gap(saved(), saved("full")) == 0
    assert "precision: auto" in Path("experiments/run/train.yml").read_text()
