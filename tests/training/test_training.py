import json
import os
import struct
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from basicsr.utils import get_root_logger
from forked import Forked
from helpers import (
    BASICSR,
    logged,
    logged_steps,
    only_on_linux,
    pairs,
    saved,
    scoring_file,
    train_file,
    tree,
    weight_gap,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lmlt_arch
from lmlt_arch.common.errors import UserError
from lmlt_arch.data.paired_dataset import PairedDataset
from lmlt_arch.models.sr_model import SRModel
from lmlt_arch.training.sampler import IterationSampler


def names(folder):
    return {path.name for path in Path("experiments/run", folder).iterdir()}


def test_exactly_total_iter_steps_are_taken_saved_and_scored(data, basicsr):
    file = train_file(data, steps=21, datasets__train__batch_size_per_gpu=5, val__val_freq=100)
    log = basicsr("train", "-opt", file)
    assert logged_steps(log) == list(range(1, 22))
    assert "21.state" in names("training_states") and "@ 21 iter" in log
    assert weight_gap(saved(), saved(step=21)) == 0
    assert "iter:      21" in next(Path("experiments/run").glob("*.log")).read_text()


def test_every_pass_sees_each_image_once_with_new_crops():
    draws = list(
        IterationSampler(images=6, batch=4, rank=0, world_size=1, seed=1, iterations=range(6))
    )
    passes = [[index for index, _ in draws[i : i + 6]] for i in range(0, 24, 6)]
    assert all(sorted(order) == list(range(6)) for order in passes) and passes[0] != passes[1]
    assert len({seed for _, seed in draws}) == 24


def test_the_seed_decides_the_run_and_the_workers_do_not(data, basicsr):
    runs = {"a": [], "b": ["datasets:train:num_worker_per_gpu=2"], "c": ["manual_seed=4"]}
    runs["d"] = ["datasets:train:prefetch_mode=cpu", "val:val_freq=1"]
    for name, forced in runs.items():
        basicsr("train", "-opt", train_file(data), "--force_yml", f"name={name}", *forced)
    assert weight_gap(saved("a"), saved("b")) == weight_gap(saved("a"), saved("d")) == 0
    assert weight_gap(saved("a"), saved("c")) > 0


def test_one_lmdb_serves_training_and_validation_and_folders_train_too(data, basicsr):
    both = {"datasets__val": pairs(data, lmdb=True), "datasets__train__num_worker_per_gpu": 1}
    assert len(logged(basicsr("train", "-opt", train_file(data, **both)), "# psnr")) == 2
    folders = {f"datasets__train__{key}": value for key, value in pairs(data).items()}
    assert logged_steps(basicsr("train", "-opt", train_file(data, **folders)))[-1] == 8


def test_validation_and_test_score_the_same_weights_and_say_which(data, basicsr):
    log = basicsr("train", "-opt", train_file(data, steps=40, val__val_freq=40))
    psnr = {}
    for key in (None, "params"):
        file = scoring_file(data, "experiments/run/models/net_g_latest.pth", path__param_key_g=key)
        assert f"Scoring [{key or 'params_ema'}]" in basicsr("test", "-opt", file)
        psnr[key] = json.loads(Path("results/run/scores.json").read_text())["scores"]["Held"][
            "psnr"
        ]
    assert "Scoring [params_ema]" in log
    assert logged(log, "# psnr") == [pytest.approx(psnr[None], abs=1e-4)]
    assert 0 < abs(psnr[None] - psnr["params"]) < 1  # the average has left its random start


def test_warm_up_reaches_the_rate_under_multistep(data, basicsr):
    schedule = {"type": "MultiStepLR", "milestones": [6], "gamma": 0.5}
    log = basicsr(
        "train", "-opt", train_file(data, train__scheduler=schedule, train__warmup_iter=4)
    )
    assert logged(log, ", lr") == [5e-4, 1e-3, 1.5e-3, 2e-3, 2e-3, 2e-3, 1e-3, 1e-3]


@pytest.mark.parametrize("fault", ["loss", "weights"])
def test_divergence_stops_the_run_with_the_last_checkpoint_intact(
    fault, data, basicsr, monkeypatch
):
    step = SRModel.optimize_parameters

    def poisoned(model, current_iter):
        if (fault, current_iter) == ("loss", 6):
            model.lq[0] = torch.nan
        step(model, current_iter)
        if (fault, current_iter) == ("weights", 8):
            model.net_g.head.bias.data[0] = torch.inf

    monkeypatch.setattr(SRModel, "optimize_parameters", poisoned)
    text = basicsr.refuses("train", "-opt", train_file(data))
    assert "not finite" in text and "iteration 4 is intact" in text
    assert names("models") == {"net_g_4.pth", "net_g_best.pth"}
    assert lmlt_arch.load("experiments/run/models/net_g_4.pth").scale == 2


def test_a_failed_write_fails_the_run_and_spoils_nothing(data, basicsr):
    basicsr("train", "-opt", train_file(data, network_g__dim=64))
    before = tree("experiments/run/models")
    file = train_file(data, steps=12, network_g__dim=64)

    small_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))"
    with Forked("train", "-opt", file, "--auto_resume", prelude=small_disk) as run:
        text = run.finish()
    assert run.returncode == 1 and "Cannot write" in text and "Traceback" not in text
    assert tree("experiments/run/models") == before


@only_on_linux("Only a forked worker inherits the patch")
def test_a_file_that_goes_bad_mid_run_is_named_and_the_work_is_saved(data, basicsr, monkeypatch):
    read = PairedDataset.__getitem__
    calls = iter(range(99))

    def failing(dataset, index):
        if next(calls) == 5:
            raise UserError("Cannot read 3.png")
        return read(dataset, index)

    monkeypatch.setattr(PairedDataset, "__getitem__", failing)
    loader = {"datasets__train__prefetch_mode": "cpu", "datasets__train__num_worker_per_gpu": 1}
    text = basicsr.refuses("train", "-opt", train_file(data, **loader))
    assert "Cannot read 3.png" in text and "Traceback" not in text
    assert names("training_states") == {"2.state"}


def test_the_best_is_kept_and_old_checkpoints_are_pruned(data, basicsr):
    worst_is_best = {"val__metrics__psnr__better": "lower", "logger__keep_checkpoints": 2}
    basicsr("train", "-opt", train_file(data, steps=16, **worst_is_best))
    assert names("training_states") == {"12.state", "16.state"}
    assert names("models") == {f"net_g_{step}.pth" for step in (12, 16, "best", "latest")}
    basicsr("train", "-opt", train_file(data, steps=16, name="all"))
    assert weight_gap(saved(step="best"), saved("all", 4)) == 0
    assert weight_gap(saved("all", "best"), saved("all", 16)) == 0


def test_tensorboard_gets_losses_scores_and_images_whatever_the_name(data, basicsr):
    basicsr("train", "-opt", train_file(data, name="debugging", logger__use_tb_logger=True))
    tags = EventAccumulator("tb_logger/debugging").Reload().Tags()
    assert {"losses/l_pix", "losses/l_freq", "metrics/Held/psnr", "lr"} <= set(tags["scalars"])
    assert len(tags["images"]) == 3
    assert Path("experiments/debugging/training_states/4.state").exists()


@pytest.mark.slow
def test_wandb_mirrors_tensorboard(data, workspace):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    offline |= {f"WANDB_{kind}_DIR": str(workspace) for kind in ("CACHE", "CONFIG", "DATA")}
    mirrored = {"logger__use_tb_logger": True, "logger__wandb": {"project": "trial"}}
    with Forked("train", "-opt", train_file(data, **mirrored), **offline) as run:
        assert "Use wandb logger with id=" in run.finish() and run.returncode == 0, run.text
    (record,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert all(tag in record.read_bytes() for tag in (b"losses/l_freq", b"metrics/Held/psnr"))


def test_the_debug_flag_sets_the_name_and_the_rates(data, basicsr):
    basicsr("train", "-opt", train_file(data, steps=9), "--debug")
    states = Path("experiments/debug_run/training_states").iterdir()
    assert {state.stem for state in states} == {"8", "9"}


@pytest.mark.slow
def test_a_terminal_shows_a_progress_bar(data):
    fcntl = pytest.importorskip("fcntl")
    termios = pytest.importorskip("termios")
    reader, terminal = os.openpty()
    command = [*BASICSR, "train", "-opt", train_file(data)]
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
    with subprocess.Popen(command, stderr=terminal) as run:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(reader, 4096):
                shown += chunk
    assert run.returncode == 0 and b"8/8" in shown


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_micro_batches_add_up_to_the_whole_batch(reduction, data, basicsr):
    settings = {"datasets__train__batch_size_per_gpu": 5, "train__pixel_opt__reduction": reduction}
    settings["train__optim_g"] = {"type": "SGD", "lr": 0.1 if reduction == "mean" else 1e-5}
    whole = basicsr("train", "-opt", train_file(data, steps=3, name="whole", **settings))
    parts = basicsr(
        "train", "-opt", train_file(data, steps=3, train__micro_batch_size=2, **settings)
    )
    assert weight_gap(saved(), saved("whole")) < 1e-6
    assert logged(parts, "l_pix") == pytest.approx(logged(whole, "l_pix"), rel=1e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["LMLT", "ESCANet"])
def test_mixed_precision_learns_and_saves_float32(kind, precision, data, basicsr):
    full = basicsr("train", "-opt", train_file(data, network_g__type=kind))
    layers = []
    losses = []  # observed, since float16 can log the same digits as float32

    def note_dtype(module, inputs, output):
        if torch.is_grad_enabled() and isinstance(module, (torch.nn.Conv2d, torch.nn.Linear)):
            layers.append(output.dtype)
        elif type(module).__name__.endswith("Loss"):
            losses.append(inputs[0].dtype)

    with torch.nn.modules.module.register_module_forward_hook(note_dtype):
        mixed = basicsr(
            "train", "-opt", train_file(data, network_g__type=kind, train__precision=precision)
        )
    head, *body, tail = layers[: len(layers) // (len(logged_steps(mixed)) + 1)]  # and the dry run
    assert set(body) == {getattr(torch, precision)}
    assert {head, tail, *losses} == {torch.float32} and losses
    assert logged(mixed, "l_freq")[0] == pytest.approx(logged(full, "l_freq")[0], rel=0.01)
    first, last = logged(mixed, "# psnr")
    assert last > first
    assert {tensor.dtype for tensor in saved()["params"].values()} == {torch.float32}


EDSR = {
    "type": "EDSR",
    "num_in_ch": 3,
    "num_out_ch": 3,
    "num_feat": 8,
    "num_block": 1,
    "upscale": 2,
}
SWINIR = {"type": "SwinIR", "upscale": 2, "img_size": 16, "window_size": 8, "depths": [2]}
SWINIR |= {"embed_dim": 12, "num_heads": [2], "upsampler": "pixelshuffledirect"}


@pytest.mark.parametrize(("model", "network"), [("SRModel", EDSR), ("SwinIRModel", SWINIR)])
def test_upstream_architectures_train_and_test(model, network, data, basicsr):
    upstream = {"model_type": model, "network_g": network}
    log = basicsr("train", "-opt", train_file(data, train__optim_g__type="AdamW", **upstream))
    assert len(logged(log, "l_freq")) == 8
    file = scoring_file(
        data, "experiments/run/models/net_g_latest.pth", val__save_img=True, **upstream
    )
    assert logged(basicsr("test", "-opt", file), "# psnr") == logged(log, "# psnr")[-1:]
    assert json.loads(Path("results/run/scores.json").read_text())["multiply_adds"] > 0
    assert "upscales by 4" in basicsr.refuses(
        "check", "-opt", file, "--force_yml", "network_g:upscale=4"
    )


@pytest.mark.slow
def test_spawned_workers_give_the_same_run(data, basicsr):
    spawn = "import multiprocessing; multiprocessing.set_start_method('spawn', force=True)"
    file = train_file(data, datasets__train__num_worker_per_gpu=1)
    with Forked("train", "-opt", file, prelude=spawn) as run:
        assert run.finish() and run.returncode == 0, run.text
    basicsr("train", "-opt", train_file(data, name="here"))
    assert weight_gap(saved(), saved("here")) == 0


def test_the_log_file_gets_nothing_after_its_run(data, basicsr):
    basicsr("train", "-opt", train_file(data, steps=1))
    get_root_logger().warning("Said later")
    (log,) = Path("experiments/run").glob("*.log")
    assert "End of training" in log.read_text() and "Said later" not in log.read_text()
