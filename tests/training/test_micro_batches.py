"""A batch that does not fit runs in micro-batches, and trains the same weights."""

import math
import random
import re
from pathlib import Path

import pytest
import torch
from forked import Forked, two_ranks
from helpers import logged, logged_steps, on, only_on_linux, saved, train_file, weight_gap
from models.test_gan import DISCRIMINATOR, GAN
from training.test_speed_ups import compile_with

from lmlt_arch.common import memory
from lmlt_arch.training import micro_batches

RUN = {
    "steps": 2,
    "datasets__val": None,
    "datasets__train__batch_size_per_gpu": 16,
    "datasets__train__dataset_enlarge_ratio": 8,
    "train__optim_g": {"type": "SGD", "lr": 0.1},  # Adam would hide a wrong scale of the gradients
    "train__fft_opt": None,
}
LEVELS = {"type": "LMLT", "dim": 36, "n_blocks": 2, "scale": 2}
TOO_LITTLE = 1.5e6  # bytes, where a step of the default network takes about 3 MB

on_linux = only_on_linux("Only Linux enforces this limit")


@pytest.fixture
def free(monkeypatch):
    """Sets the free memory. Nothing raises an error past it, as on a GPU under Windows."""
    return lambda size: monkeypatch.setattr(micro_batches, "free_bytes", lambda _: size)


def sizes_in(log):
    return [int(size) for size in re.findall(r"micro-batches of up to (\d+)", log)]


def train_whole(basicsr, file, *forced):
    log = basicsr("train", "-opt", file, "--force_yml", "name=whole", *forced)
    assert not sizes_in(log)
    return log


def test_the_sizes_are_the_fewest_and_the_most_even():
    chance = random.Random(0)
    for _ in range(500):
        batch = chance.randint(1, 200)
        capacity = chance.uniform(1, 250)
        size = micro_batches.even_size(batch, capacity)
        parts = math.ceil(batch / size)
        assert size <= capacity and (parts - 1) * int(capacity) < batch
        assert parts * size - batch < parts


@on_linux
@pytest.mark.slow
def test_under_a_real_limit_the_default_trains_where_the_whole_batch_cannot(data, basicsr):
    file = train_file(data, network_g=LEVELS, train__kernel="torch", **RUN)
    limit = "import helpers; helpers.limit_memory(300e6)"
    unsplit = "from lmlt_arch.training import micro_batches; micro_batches.FEWEST = 99"
    with Forked("train", "-opt", file, prelude=f"{limit}\n{unsplit}") as run:
        assert "ran out of memory" in run.finish() and run.returncode == 1
    with Forked("train", "-opt", file, prelude=limit) as run:
        assert sizes_in(run.finish()) and run.returncode == 0, run.text
    train_whole(basicsr, file)
    assert weight_gap(saved(), saved("whole")) < 1e-6


def test_a_gpu_with_little_memory_left_trains_the_same_weights(data, basicsr, device, free):
    file = train_file(data, network_g=LEVELS | {"n_blocks": 1}, **RUN, **on(device))
    train_whole(basicsr, file)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_allocated() + 150e6) / total)
    else:
        free(100e6)
    try:
        assert sizes_in(basicsr("train", "-opt", file))
    finally:
        if device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert weight_gap(saved(), saved("whole")) < 1e-4


@only_on_linux("Windows does not tell us its free memory")
def test_less_memory_gives_smaller_parts_with_the_same_losses(data, basicsr, free):
    file = train_file(data, **RUN | {"train__fft_opt": {"type": "FFTLoss"}})
    whole = train_whole(basicsr, file)
    assert "A step of 16 patches needs about" in whole
    sizes = []
    for size in (2 * TOO_LITTLE, TOO_LITTLE, 1):
        free(size)
        log = basicsr("train", "-opt", file)
        sizes += sizes_in(log)
        assert logged(log, "l_freq") == pytest.approx(logged(whole, "l_freq"), rel=1e-4)
        assert weight_gap(saved(), saved("whole")) < 1e-5
    assert sizes[0] > sizes[1] > sizes[2] == 1


def test_each_stage_gets_its_own_size_and_is_compiled_for_it(data, basicsr, free, monkeypatch):
    stages = [{"after_iter": 1, "gt_size": 8}, {"after_iter": 2, "gt_size": 48}]
    file = train_file(data, train__stages=stages, **RUN | {"steps": 3})
    train_whole(basicsr, file)
    seen = {}

    def compile_(function, mode, **settings):
        def run(network, criteria, batch, dtype):
            seen[batch.gt.shape[-1]] = max(len(batch.gt), seen.get(batch.gt.shape[-1], 0))
            return function(network, criteria, batch, dtype)

        return compile_with(None)(run)

    monkeypatch.setattr(torch, "compile", compile_)
    free(2 * TOO_LITTLE)
    log = basicsr("train", "-opt", file, "--force_yml", "train:compile=true")
    assert "in float32, compiled." in log and "From iteration 3: A step" in log
    assert seen[48] < seen[32] < seen[8] == 16 and sorted(sizes_in(log)) == [seen[48], seen[32]]
    assert weight_gap(saved(), saved("whole")) < 1e-6


def test_a_run_resumes_with_more_or_less_memory(data, basicsr, free):
    file = train_file(data, **RUN | {"steps": 6})
    train_whole(basicsr, file)
    for end, size in ((2, TOO_LITTLE), (4, 1e12), (6, 1)):
        free(size)
        log = basicsr(
            "train", "-opt", file, "--auto_resume", "--force_yml", f"train:total_iter={end}"
        )
        assert logged_steps(log) == [end - 1, end] and bool(sizes_in(log)) == (end != 4)
    assert weight_gap(saved(), saved("whole")) < 1e-6


SECOND_RANK_IS_FULL = f"""
import os
from lmlt_arch.training import micro_batches
if os.environ["RANK"] == "1":
    micro_batches.free_bytes = lambda _: {TOO_LITTLE}
"""


def test_all_ranks_follow_the_one_with_the_least_memory(data, basicsr):
    file = train_file(data, **RUN)
    first, second = two_ranks("train", "-opt", file, prelude=SECOND_RANK_IS_FULL)
    assert sizes_in(first.finish()), first.text
    second.finish()
    assert first.returncode == second.returncode == 0
    train_whole(basicsr, file, "datasets:train:batch_size_per_gpu=32")
    assert weight_gap(saved(), saved("whole")) < 1e-6


OWN = """
    from lmlt_arch.models.sr_model import SRModel as Ours

    class Centred(nn.Module):
        def forward(self, x):
            return x - x.mean(0)

    class Hungry(nn.Module):
        "It needs a workspace that no count of tensors shows, as cuDNN may."
        def forward(self, x):
            if len(x) > 4:
                raise torch.OutOfMemoryError
            return x

    @ARCH_REGISTRY.register()
    class Own(nn.Sequential):
        def __init__(self, middle):
            layer = {"norm": nn.BatchNorm2d(64), "centred": Centred(), "hungry": Hungry()}
            layer = layer.get(middle, nn.Dropout())
            super().__init__(nn.Conv2d(3, 64, 3, padding=1), layer, nn.Conv2d(64, 12, 1))
            self.append(nn.PixelShuffle(2))

    @LOSS_REGISTRY.register()
    class RootLoss(nn.Module):
        def forward(self, output, target):
            return (output - target).square().sum().sqrt()

    @MODEL_REGISTRY.register()
    class Calling(Ours):
        def optimize_parameters(self, current_iter):
            self.gt = self.gt.flip(1)
            super().optimize_parameters(current_iter)
"""
COUPLED = {
    "network_g has batch norm": {"network_g": {"type": "Own", "middle": "norm"}},
    "which patches are together": {"network_g": {"type": "Own", "middle": "centred"}},
    "l_pix depends on which patches": {"train__pixel_opt": {"type": "RootLoss"}},
}


@pytest.mark.parametrize("reason", COUPLED)
def test_a_batch_whose_gradients_would_change_is_refused(reason, custom, data, basicsr, free):
    custom(OWN)
    file = train_file(data, **RUN, **COUPLED[reason])
    free(TOO_LITTLE)
    text = basicsr.refuses("train", "-opt", file)
    assert reason in text and not Path("experiments/run").exists()
    (size,) = re.findall(r"set train.micro_batch_size: (\d+)", text)
    basicsr("check", "-opt", file, "--force_yml", f"train:micro_batch_size={size}")


def test_dropout_is_no_reason_to_refuse(custom, data, basicsr, free):
    custom(OWN)
    free(TOO_LITTLE)
    file = train_file(data, network_g={"type": "Own", "middle": "dropout"}, **RUN)
    assert sizes_in(basicsr("check", "-opt", file))


def test_a_size_that_runs_out_of_memory_after_all_is_lowered(custom, data, basicsr, free):
    custom(OWN)
    file = train_file(data, network_g={"type": "Own", "middle": "hungry"}, **RUN)
    free(TOO_LITTLE)
    assert sizes_in(basicsr("train", "-opt", file)) == [4]


def test_a_named_size_is_kept_or_refused(data, basicsr, free):
    free(TOO_LITTLE)
    command = ("check", "-opt", train_file(data, **RUN), "--force_yml")
    assert not sizes_in(basicsr(*command, "train:micro_batch_size=3"))
    assert "Lower train.micro_batch_size" in basicsr.refuses(*command, "train:micro_batch_size=15")


@pytest.mark.parametrize("model_type", ["Calling", "SRGANModel"])
@pytest.mark.slow
def test_subclasses_and_gans_are_split_too(model_type, custom, data, basicsr, free):
    custom(OWN)
    custom(DISCRIMINATOR, "custom/discriminator.py")
    gan = GAN | {"network_d": {"type": "Discriminator"}}
    file = train_file(data, **RUN, **(gan if model_type == "SRGANModel" else {}))
    train_whole(basicsr, file, f"model_type={model_type}")
    free(TOO_LITTLE)
    assert sizes_in(basicsr("train", "-opt", file, "--force_yml", f"model_type={model_type}"))
    assert weight_gap(saved(), saved("whole")) < 1e-6


@pytest.mark.parametrize(
    ("own", "file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("4:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("0::/", "memory.max"),
    ],
)
def test_the_limit_of_a_slurm_job_or_container_counts(own, file, workspace, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUPS", workspace)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", Path("own"))
    Path("own").write_text(f"5:cpu:/other\n{own}\n")
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("max\n")
    assert memory.host_memory_bytes() > 1e9
    Path(file).write_text("500000000\n")
    assert memory.host_memory_bytes() == 5e8
