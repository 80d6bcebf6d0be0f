"""What `train.compile` and `train.kernel` come to, and the dry run's check of their gradients."""

from itertools import count
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
from forked import two_ranks
from helpers import REPOSITORY, logged_steps, need_triton, on, saved, train_file, weight_gap

from lmlt_arch import LMLT, ESCANet
from lmlt_arch.archs.lmlt_arch import WindowAttention
from lmlt_arch.config.option_file import read_option_file
from lmlt_arch.config.run_config import RunConfig
from lmlt_arch.config.schema import Options, validate
from lmlt_arch.engine import kernel_race, timing, training
from lmlt_arch.engine.cpu import training as cpu_training
from lmlt_arch.engine.gpu.attention import TritonAttention
from lmlt_arch.engine.gradients import LAYER_TOLERANCE, kernel_error
from lmlt_arch.models import sr_model
from lmlt_arch.training import speed_ups

LEVELS = {"network_g": {"type": "LMLT", "dim": 8, "n_blocks": 1, "scale": 2}}
SHORT = {"steps": 2, "datasets__val": None}


def shipped(name="LMLT_Large_x2", *forced, num_gpu=1):
    options = validate(Options, read_option_file(REPOSITORY / f"options/train_{name}.yml", forced))
    return RunConfig(options=options, is_train=True, num_gpu=num_gpu, geometry=None)


def test_auto_compiles_long_runs_of_our_networks_on_cuda(monkeypatch):
    train = shipped().options.train
    assert (train.precision, train.compile, train.kernel) == ("float32", "auto", "auto")
    assert speed_ups.worth_compiling(shipped()) is True
    assert speed_ups.worth_compiling(shipped("ESCANet_Base_x4")) is True
    others = [
        shipped(num_gpu=0),
        shipped(num_gpu=2),
        shipped("LMLT_Large_x2", "network_g:type=EDSR"),
        shipped("LMLT_Tiny_photo_gan_x4"),
        shipped("LMLT_Large_x2", "train:total_iter=1000"),
    ]
    assert [speed_ups.worth_compiling(options) for options in others] == [False] * 5
    monkeypatch.setattr(RunConfig, "is_distributed", True)
    assert speed_ups.worth_compiling(shipped(num_gpu=8))


def test_auto_takes_the_triton_kernel_on_a_gpu_that_can_run_it(monkeypatch):
    need_triton()
    monkeypatch.setattr(torch.Tensor, "device", torch.device("cuda"), raising=False)
    monkeypatch.setattr(training, "unsupported_reason", lambda _: None)
    for network, layers in ((LMLT(8, 1), 4), (ESCANet(8, 1), 0)):
        kernels = training.ready_for_training(network, "float32", "auto")
        assert list(kernels.values()) == [TritonAttention] * layers
    monkeypatch.setattr(training, "unsupported_reason", lambda _: "it is too old")
    assert not training.ready_for_training(LMLT(8, 1), "float32", "auto")
    with pytest.raises(ValueError, match="too old"):
        training.ready_for_training(LMLT(8, 1), "float32", "triton")


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_the_triton_kernel_passes_its_check_until_the_arch_is_edited(
    precision, device, quick_interpreter, monkeypatch
):
    if (device.type, precision) == ("cpu", "bfloat16"):
        pytest.skip("Triton's interpreter has no bfloat16")
    dtype = getattr(torch, precision)
    kernels = training.ready_for_training(LMLT(84, 1).to(device), precision, "triton")
    kernels = dict(list(kernels.items())[:1])
    assert 0 < kernel_error(kernels, dtype) < LAYER_TOLERANCE[dtype] / 2
    attend = WindowAttention.attend
    monkeypatch.setattr(WindowAttention, "attend", lambda s, q, k, v: attend(s, 1.2 * q, k, v))
    assert kernel_error(kernels, dtype) > LAYER_TOLERANCE[dtype]


def test_a_wrong_kernel_is_left_out_or_refused(data, basicsr, quick_interpreter, monkeypatch):
    file = train_file(data, **LEVELS, **SHORT)
    assert "in float32, not compiled, with the CPU kernel." in basicsr("train", "-opt", file)
    basicsr("train", "-opt", file, "--force_yml", "name=eager", "train:kernel=torch")
    right = cpu_training._weight_gradient
    monkeypatch.setattr(cpu_training, "_weight_gradient", lambda *given: 1.05 * right(*given))
    log = basicsr("train", "-opt", file)
    assert "train.kernel: auto falls back to torch, since its gradients differ" in log
    assert "in float32, not compiled." in log and weight_gap(saved(), saved("eager")) == 0

    attend = WindowAttention.attend
    monkeypatch.setattr(WindowAttention, "attend", lambda s, q, k, v: attend(s, 2 * q, k, v))
    text = basicsr.refuses("train", "-opt", file, "--force_yml", "name=new", "train:kernel=triton")
    assert "train.kernel cannot be used" in text and not Path("experiments/new").exists()


def compile_with(fault):
    """A `torch.compile` whose losses are right. One layer's gradient may be 5% off."""

    def compile_(function, **_):
        if fault == "raises":
            raise RuntimeError("Dynamo is not supported on Python 3.15+")

        def run(network, *arguments):
            if fault == "fails":
                raise RuntimeError("no C++ compiler")
            if fault is None:
                return function(network, *arguments)
            last = [m for m in network.modules() if isinstance(m, torch.nn.Conv2d)][-1]
            spoiled = {"weight": 1.05 * last.weight - 0.05 * last.weight.detach()}
            with torch.nn.utils.stateless._reparametrize_module(last, spoiled):
                return function(network, *arguments)

        return run

    return compile_


@pytest.fixture
def auto_compiles(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(speed_ups, "worth_compiling", lambda opt: True)


def test_auto_compiles_unless_it_is_told_not_to(data, basicsr, auto_compiles, monkeypatch):
    monkeypatch.setattr(torch, "compile", compile_with(None))
    command = ("train", "-opt", train_file(data, **SHORT))
    assert "in float32, compiled." in basicsr(*command)
    for words in (["--debug"], ["--force_yml", "train:compile=false"]):
        assert "not compiled" in basicsr(*command, *words)


FAULTS = {
    "wrong": "gradients differ from eager PyTorch's by 5.0%",
    "fails": "no C++ compiler",
    "raises": "Dynamo is not supported",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_auto_falls_back_and_true_is_refused(fault, data, basicsr, auto_compiles, monkeypatch):
    file = train_file(data, **SHORT)
    basicsr("train", "-opt", file, "--force_yml", "name=eager", "train:compile=false")
    monkeypatch.setattr(torch, "compile", compile_with(fault))
    log = basicsr("train", "-opt", file)
    assert "train.compile: auto falls back to false" in log and FAULTS[fault] in log
    assert "not compiled" in log and weight_gap(saved(), saved("eager")) == 0
    text = basicsr.refuses("train", "-opt", file, "--force_yml", "name=new", "train:compile=true")
    assert FAULTS[fault] in text and not Path("experiments/new").exists()


OWN = """
    @ARCH_REGISTRY.register()
    class Own(nn.Sequential):
        def __init__(self, middle):
            layers = {"norm": nn.BatchNorm2d(8), "dropout": nn.Dropout(), "none": nn.Identity()}
            super().__init__(nn.Conv2d(3, 8, 3, padding=1), layers[middle], nn.Conv2d(8, 12, 1))
            self.append(nn.PixelShuffle(2))
"""


@pytest.mark.parametrize(
    ("middle", "precision"),
    [("norm", "float32"), ("dropout", "float32"), ("none", "bfloat16"), ("none", "float16")],
)
@pytest.mark.slow
def test_a_users_network_is_checked_too(middle, precision, custom, data, basicsr, monkeypatch):
    custom(OWN)
    batch = {"datasets__train__batch_size_per_gpu": 12, "datasets__train__dataset_enlarge_ratio": 2}
    settings = {"train__compile": True, "train__precision": precision, **batch, **SHORT}
    file = train_file(data, network_g={"type": "Own", "middle": middle}, **settings)
    monkeypatch.setattr(torch, "compile", compile_with(None))
    assert f"in {precision}, compiled." in basicsr("train", "-opt", file)
    monkeypatch.setattr(torch, "compile", compile_with("wrong"))
    assert "gradients differ" in basicsr.refuses("check", "-opt", file)


ONE_RANK_FAILS = """
import os, torch
from training import test_speed_ups
from lmlt_arch.training import speed_ups
speed_ups.worth_compiling = lambda opt: True
torch.compile = test_speed_ups.compile_with("wrong" if os.environ["RANK"] == "1" else None)
"""


def test_all_processes_fall_back_together(data):
    first, second = two_ranks("train", "-opt", train_file(data, **SHORT), prelude=ONE_RANK_FAILS)
    assert "falls back to false, since it failed in another process" in first.finish(), first.text
    second.finish()
    assert logged_steps(first.text) == [1, 2] and first.returncode == second.returncode == 0


def test_a_model_with_its_own_step_never_sees_auto(custom, data, basicsr):
    custom("""
        @MODEL_REGISTRY.register()
        class Stepping(SRModel):
            def optimize_parameters(self, current_iter):
                print("compile is", self.opt["train"]["compile"])
                self.log_dict = {}
    """)
    for settings in ({}, {"train__compile": False}):
        own = {"model_type": "Stepping", "train__fft_opt": None, "train__ema_decay": 0}
        file = train_file(data, **own, **settings, **SHORT)
        assert "compile is False" in basicsr("check", "-opt", file)


def test_a_long_run_takes_the_speed_ups_of_its_device(data, basicsr, device, monkeypatch):
    monkeypatch.setattr(speed_ups, "LONG_RUN", 2)
    log = basicsr("train", "-opt", train_file(data, **LEVELS, **SHORT, **on(device)))
    expected = {"cuda": "compiled", "cpu": "not compiled, with the CPU kernel"}
    assert f"runs in float32, {expected[device.type]}" in log and "falls back" not in log
    assert ("with the Triton kernel" in log) == ("auto takes the Triton kernel" in log)


@pytest.fixture
def auto_offers_triton(quick_interpreter, monkeypatch):
    """As on a GPU. Triton's interpreter really is the slower of the two."""
    usual = training.ready_for_training

    def ready(network, precision, kernel):
        return usual(network, precision, "triton" if kernel == "auto" else kernel)

    monkeypatch.setattr(sr_model, "ready_for_training", ready)
    monkeypatch.setattr(kernel_race, "RACE_SECONDS", 0)


FEW_WINDOWS = {
    "network_g": LEVELS["network_g"] | {"levels": 2},
    "datasets__train__batch_size_per_gpu": 1,
    "datasets__val": None,
    "steps": 1,
}


@pytest.mark.slow
def test_auto_drops_a_slower_kernel_but_a_named_one_stays(data, basicsr, auto_offers_triton):
    file = train_file(data, **FEW_WINDOWS)
    log = basicsr("train", "-opt", file)
    assert "train.kernel: auto takes PyTorch's layers" in log and "not compiled." in log
    basicsr("train", "-opt", file, "--force_yml", "name=eager", "train:kernel=torch")
    assert weight_gap(saved(), saved("eager")) == 0
    log = basicsr("train", "-opt", file, "--force_yml", "train:kernel=triton")
    assert "with the Triton kernel" in log and "auto takes" not in log


@pytest.mark.slow
def test_auto_keeps_a_faster_kernel(data, basicsr, auto_offers_triton, monkeypatch):
    """The clock counts calls of PyTorch's attention, which the kernel does without."""
    attend = Mock(side_effect=WindowAttention.attend)
    ticks = count()
    monkeypatch.setattr(timing, "clock", lambda _: next(ticks) + attend.call_count)
    usual = kernel_race._both_ways

    def counted(*arguments):
        with patch.object(WindowAttention, "attend", lambda *given: attend(*given)):
            usual(*arguments)

    monkeypatch.setattr(kernel_race, "_both_ways", counted)
    log = basicsr("train", "-opt", train_file(data, **FEW_WINDOWS))
    assert "auto takes the Triton kernel" in log and "not compiled, with the Triton kernel" in log
    windows = {len(call.args[1]) for call in attend.call_args_list}
    assert windows == {64, 16}  # those of the run's own patch, at both levels
