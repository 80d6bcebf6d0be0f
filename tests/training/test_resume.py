import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from forked import Forked, signals
from helpers import logged, logged_steps, process, saved, train_file, tree, weight_gap

KILLS = int(os.environ.get("LMLT_ARCH_KILLS", 4))
STATES = Path("experiments/run/training_states")


def start(file):
    """A run in its own process group, once it has taken a step."""
    run = Forked("train", "-opt", file, "--auto_resume")
    run.read_until("l_pix")
    return run


def seconds_per_step(run, steps):
    """Lets the run take that many, so that a kill finds it as far along on any machine."""
    began = time.monotonic()
    for _ in range(steps):
        run.read_until("l_pix")
    return (time.monotonic() - began) / steps


@pytest.mark.slow
def test_kills_at_random_moments_change_nothing(data, basicsr):
    busy = {
        "steps": 25 * KILLS,
        "network_g": {"type": "LMLT", "dim": 8, "n_blocks": 2, "scale": 2, "drop_rate": 0.1},
        "datasets__train__num_worker_per_gpu": 2,
        "datasets__train__batch_size_per_gpu": 3,
        "logger__save_checkpoint_freq": 2,
        "logger__keep_checkpoints": 2,
    }
    basicsr("train", "-opt", train_file(data, name="unbroken", **busy))
    file = train_file(data, **busy)
    chance = random.Random(0)
    for kill in range(KILLS):
        with start(file) as run:
            pace = seconds_per_step(run, chance.randint(2, 5))  # two more steps span a save
            time.sleep(chance.uniform(0, 2 * pace))
            deadline = time.monotonic() + 4 * pace  # every other kill waits for a save to begin
            while kill % 2 and time.monotonic() < deadline and not any(STATES.parent.glob("*/.p*")):
                pass
            os.killpg(run.pid, signal.SIGKILL)
        assert run.returncode == -signal.SIGKILL
    assert "Resuming training" in basicsr("train", "-opt", file, "--auto_resume")
    for step in ("latest", "best"):
        assert weight_gap(saved(step=step), saved("unbroken", step)) == 0
    assert not any(STATES.parent.glob("*/.*"))


@pytest.mark.parametrize("number", signals("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"))
@pytest.mark.slow
def test_a_signal_to_every_process_saves_a_state(number, data, basicsr):
    rare = {"logger__save_checkpoint_freq": 10_000, "val__val_freq": 10_000}
    rare |= {"steps": 10_000, "datasets__train__num_worker_per_gpu": 2}
    with start(train_file(data, **rare)) as run:
        os.killpg(run.pid, number)
        rest = run.finish()
    assert run.returncode == 128 + number and "--auto_resume" in rest and "Traceback" not in rest
    (state,) = STATES.iterdir()
    end = f"train:total_iter={int(state.stem) + 3}"
    basicsr("train", "-opt", "train.yml", "--auto_resume", "--force_yml", end)
    basicsr("train", "-opt", "train.yml", "--force_yml", end, "name=unbroken")
    assert weight_gap(saved(), saved("unbroken")) == 0


@pytest.mark.parametrize("victim", ["training_states/12.state", "models/net_g_12.pth"])
def test_a_torn_save_falls_back_to_the_newest_whole_one(victim, data, basicsr):
    file = train_file(data, steps=12, manual_seed=None, train__precision="float16")
    basicsr("train", "-opt", file)
    unbroken = saved()
    torn = STATES.parent / victim
    torn.write_bytes(torn.read_bytes()[:2000])
    (STATES / "best.state").touch()
    log = basicsr("train", "-opt", file, "--auto_resume")
    assert logged_steps(log) == [9, 10, 11, 12] and "Skipping 12.state" in log
    assert weight_gap(saved(), unbroken) == 0


def test_with_no_whole_state_nothing_is_thrown_away(data, basicsr):
    basicsr("train", "-opt", train_file(data, steps=4))
    (STATES / "4.state").write_bytes(b"")
    assert "cannot be resumed" in basicsr.refuses("train", "-opt", "train.yml", "--auto_resume")
    assert [path.name for path in Path("experiments").iterdir()] == ["run"]


def test_a_named_state_comes_first_until_its_run_has_saved(data, basicsr):
    basicsr("train", "-opt", train_file(data))
    command = ("train", "-opt", "train.yml", "--auto_resume", "--force_yml")
    named = f"path:resume_state={STATES}/4.state"
    assert logged_steps(basicsr(*command, named)) == [5, 6, 7, 8]
    assert logged_steps(basicsr(*command, named)) == []


@pytest.mark.parametrize("still_named", [False, True])
def test_going_back_to_a_state_sets_the_later_ones_aside(still_named, data, basicsr):
    file = train_file(data, steps=12, logger__save_checkpoint_freq=2)
    basicsr("train", "-opt", file)
    abandoned = {path.name: content for path, content in tree(STATES.parent).items()}
    back = [f"path:resume_state={STATES}/2.state", "train:optim_g:lr=1e-4"]
    assert "move to its folder" in basicsr("check", "-opt", file, "--force_yml", *back)
    basicsr("train", "-opt", file, "--force_yml", *back, "train:total_iter=6")
    again = ("train", "-opt", file, "--auto_resume", "--force_yml")
    log = basicsr(*again, *back[not still_named :], "train:total_iter=8")
    assert logged_steps(log) == [7, 8] and saved(step="best")["best"]["iter"] == 8
    spelled_otherwise = back[0].replace("=", "=./")
    assert logged_steps(basicsr(*again, spelled_otherwise, back[1])) == [9, 10, 11, 12]

    (aside,) = STATES.parent.glob("abandoned_*")
    kept = {path.name: content for path, content in tree(aside).items()}
    assert len(kept) == 12 and kept.items() <= abandoned.items()
    log = basicsr(*again, f"path:resume_state={aside}/training_states/10.state")
    assert logged_steps(log) == [11, 12]
    assert weight_gap(saved(), torch.load(aside / "models/net_g_latest.pth")) == 0


def test_resuming_under_a_new_name_and_from_the_runs_own_copy(data, basicsr):
    basicsr("train", "-opt", train_file(data), "--force_yml", "train:optim_g:lr=1e-3")
    unbroken = saved()
    copy = "experiments/run/train.yml"
    basicsr("train", "-opt", copy, "--force_yml", "name=new", f"path:resume_state={STATES}/4.state")
    (STATES / "8.state").unlink()
    basicsr("train", "-opt", copy, "--auto_resume")
    assert weight_gap(saved("new"), unbroken) == weight_gap(saved(), unbroken) == 0


def test_an_edited_schedule_applies_and_is_reported(data, basicsr):
    basicsr("train", "-opt", train_file(data))
    edited = {"steps": 16, "train__optim_g__lr": 0.01}
    log = basicsr("train", "-opt", train_file(data, **edited), "--auto_resume")
    fresh = basicsr("train", "-opt", train_file(data, name="fresh", **edited))
    assert logged(log, ", lr") == logged(fresh, ", lr")[8:]
    assert "lr was 0.002 and is now 0.01" in log and "periods was [8] and is now [16]" in log
    for forced, cause in (("network_g:dim=16", "does not fit"), ("train:total_iter=4", "past")):
        command = ("train", "-opt", train_file(data, steps=16), "--auto_resume", "--force_yml")
        assert cause in basicsr.refuses(*command, forced)


def test_the_best_score_survives_a_resume(data, basicsr):
    worst_is_best = {"val__metrics__psnr__better": "lower"}
    basicsr("train", "-opt", train_file(data, **worst_is_best))
    log = basicsr("train", "-opt", train_file(data, steps=12, **worst_is_best), "--auto_resume")
    assert log.count("@ 4 iter") == log.count("# psnr") > 0
    assert saved(step="best")["best"]["iter"] == 4


# Upstream BasicSR, but for the two calls with which it puts a state on a GPU.
UPSTREAM = """
import os, torch, lmlt_arch
from basicsr.train import train_pipeline
torch.cuda.current_device = lambda: 0
torch.UntypedStorage.cuda = lambda storage, device: storage
train_pipeline(os.getcwd())
"""


@pytest.mark.slow
def test_states_pass_between_upstream_basicsr_and_us(data, basicsr):
    schedule = {"type": "MultiStepLR", "milestones": [6, 10], "gamma": 0.5}
    file = train_file(data, steps=12, train__fft_opt=None, train__scheduler=schedule)
    upstream = (sys.executable, "-c", UPSTREAM, "-opt", file, "--auto_resume", "--force_yml")
    process(*upstream, "train:total_iter=4")
    ours = basicsr("train", "-opt", file, "--auto_resume", "--force_yml", "train:total_iter=8")
    assert logged(ours, ", lr") == [2e-3, 2e-3, 1e-3, 1e-3] and " was " not in ours
    assert torch.load(STATES / "8.state")["optimizers"][0]["state"][0]["step"] == 8
    theirs = process(*upstream, "train:total_iter=12")
    assert logged(theirs, ", lr") == [1e-3, 1e-3, 5e-4, 5e-4]
