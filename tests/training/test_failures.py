"""However a run ends, it says why in one message and leaves a state to go on from."""

import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from forked import Forked, two_ranks
from helpers import logged_steps, saved, scoring_file, train_file, tree, weight_gap

from lmlt_arch.models.sr_model import SRModel

STATES = Path("experiments/run/training_states")
RARE = {"steps": 100_000, "logger__save_checkpoint_freq": 100_000, "val__val_freq": 100_000}


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def assert_goes_on_exactly(basicsr, step, file="train.yml"):
    end = ("--force_yml", f"train:total_iter={step + 2}")
    assert logged_steps(basicsr("train", "-opt", file, "--auto_resume", *end))[0] == step + 1
    basicsr("train", "-opt", file, *end, "name=unbroken")
    assert weight_gap(saved(), saved("unbroken")) == 0


def test_a_live_run_keeps_its_folder_and_its_lock_dies_with_it(data, basicsr):
    file = train_file(data, datasets__train__num_worker_per_gpu=1, **RARE)
    with Forked("train", "-opt", file) as run:
        run.read_until("l_pix")
        for words in (["train"], ["train", "--auto_resume"], ["check"]):
            assert "Another run is using" in basicsr.refuses(*words, "-opt", file)
        assert [path.name for path in Path("experiments").glob("r*")] == ["run"]
        (worker,) = children(run.pid)
        os.kill(worker, signal.SIGSTOP)  # it outlives the run
        os.kill(run.pid, signal.SIGKILL)
        run.process.join()
        basicsr("train", "-opt", train_file(data, steps=1))
    assert not list(Path("experiments").rglob("*.lock"))


def test_of_runs_that_start_together_one_gets_the_folder(data):
    together = """
import os, time, pathlib
from lmlt_arch.training import dry_run
def wait(plan):
    pathlib.Path(f"{os.getpid()}.ready").touch()
    while len(list(pathlib.Path().glob("*.ready"))) < 3:
        time.sleep(0.001)
dry_run.dry_run = wait
"""
    Path("experiments/run/models").mkdir(parents=True)
    Path("experiments/run/models/old.pth").touch()
    words = ("train", "-opt", train_file(data, **RARE))
    with ExitStack() as stack:
        runs = [stack.enter_context(Forked(*words, prelude=together)) for _ in range(3)]
        ends = [next(x for x in run.output if "l_pix" in x or "is using" in x) for run in runs]
    assert sum("Another run" in line for line in ends) == 2
    assert len(list(Path("experiments").rglob("old.pth"))) == 1


def test_nohup_stays_in_force(data):
    nohup = "import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    with Forked("train", "-opt", train_file(data, steps=40), prelude=nohup) as run:
        run.read_until("l_pix")
        os.killpg(run.pid, signal.SIGHUP)
        assert logged_steps(run.finish())[-1] == 40 and run.returncode == 0


@pytest.mark.slow
def test_a_killed_worker_is_named_and_the_work_is_saved(data, basicsr):
    file = train_file(data, datasets__train__num_worker_per_gpu=2, **RARE)
    with Forked("train", "-opt", file) as run:
        run.read_until("l_pix")
        os.kill(children(run.pid)[0], signal.SIGKILL)
        text = run.finish()
    assert run.returncode == 1 and "worker died of SIGKILL" in text and "Traceback" not in text
    assert "SIGKILL" in next(STATES.parent.glob("*.log")).read_text()
    assert_goes_on_exactly(basicsr, logged_steps(text)[-1])


def gpu_is_full():
    raise torch.OutOfMemoryError("CUDA out of memory")


def gpu_is_full_for_cublas():
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


@pytest.mark.parametrize(
    ("exhaust", "place"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "machine"),
        (lambda: bytes(2**60), "machine"),
        (gpu_is_full, "GPU"),
        (gpu_is_full_for_cublas, "GPU"),
    ],
)
def test_running_out_of_memory_saves_the_step_before(exhaust, place, data, basicsr, monkeypatch):
    step = SRModel.optimize_parameters

    def greedy(model, current_iter):
        if current_iter == 7:
            model.net_g.head.weight.register_hook(lambda _: exhaust())
        step(model, current_iter)

    with monkeypatch.context() as patch:
        patch.setattr(SRModel, "optimize_parameters", greedy)
        text = basicsr.refuses("train", "-opt", train_file(data))
    assert f"{place} ran out of memory" in text and "iteration 6 is saved" in text
    assert_goes_on_exactly(basicsr, 6)


@pytest.mark.parametrize(("method", "last"), [("model_ema", 4), ("test", 6)])
def test_a_fault_in_code_keeps_its_traceback_and_never_saves_half_an_update(
    method, last, data, basicsr, monkeypatch
):
    usual = getattr(SRModel, method)

    def faulty(model, *arguments):
        return 1 / 0 if model.current_iter == 6 else usual(model, *arguments)

    monkeypatch.setattr(SRModel, method, faulty)
    with pytest.raises(ZeroDivisionError):
        basicsr("train", "-opt", train_file(data, val__val_freq=3))
    assert max(int(path.stem) for path in STATES.iterdir()) == last


@pytest.mark.parametrize("first", ["the log", "TensorBoard"])
def test_a_full_disk_between_checkpoints_is_one_message(first, data, basicsr):
    small_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))"
    busy = {"logger__use_tb_logger": True} | RARE
    if first == "TensorBoard":
        small_disk += "; import logging; logging.FileHandler.emit = lambda *_: None"
    with Forked("train", "-opt", train_file(data, **busy), prelude=small_disk) as run:
        text = run.finish()
    assert run.returncode == 1 and text.count("Cannot write") == 1 and "Traceback" not in text
    assert "No state was saved" in text and tree(STATES) == {}


def test_a_test_does_not_move_a_live_tests_folder(data, basicsr):
    basicsr("train", "-opt", train_file(data, steps=1))
    file = scoring_file(data, "experiments/run/models/net_g_latest.pth")
    stall = """
import time, basicsr.test
basicsr.test.get_env_info = lambda: print("under way", flush=True) or time.sleep(99)
"""
    with Forked("test", "-opt", file, prelude=stall) as run:
        run.read_until("under way")
        assert "Another run is using" in basicsr.refuses("test", "-opt", file)


FAULT = """
import os, signal, time, torch
from lmlt_arch.common.errors import UserError
from lmlt_arch.training import job
from lmlt_arch.models.sr_model import SRModel
job.NOTICE_SECONDS = 1
torch.distributed.destroy_process_group = lambda: time.sleep(999)  # as under NCCL
kind, method, rank = os.environ["FAULT"].split()
usual = getattr(SRModel, method)
def faulty(model, *arguments):
    if model.current_iter == 6 and os.environ["RANK"] == rank:
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("a slip") if kind == "bug" else torch.OutOfMemoryError()
    if model.current_iter == 6 and kind == "stuck":
        time.sleep(999)  # as a GPU would, in an exchange that never ends
    return usual(model, *arguments)
setattr(SRModel, method, faulty)
"""


@pytest.mark.parametrize(
    ("fault", "cause", "step"),
    [
        ("memory feed_data 1", "GPU ran out of memory", 5),
        ("stuck feed_data 1", "GPU ran out of memory", 5),
        ("stuck feed_data 0", "GPU ran out of memory", 5),
        ("bug test 0", "a slip", 6),
        ("kill feed_data 1", "Another process of the job has ended", 5),
    ],
)
@pytest.mark.slow
def test_an_error_on_one_rank_stops_all_and_saves_a_state(fault, cause, step, data):
    file = train_file(data, val__val_freq=2, logger__save_checkpoint_freq=100)
    ranks = two_ranks("train", "-opt", file, prelude=FAULT, FAULT=fault)
    with ranks[0], ranks[1]:
        texts = [rank.finish() for rank in ranks]
    for rank, text in list(zip(ranks, texts, strict=True))[: 1 if "kill" in fault else 2]:
        assert rank.returncode == 1 and cause in text, text[-2000:]
    assert "".join(texts).count("Traceback") == ("bug" in fault)
    assert [path.name for path in STATES.iterdir()] == [f"{step}.state"]
    assert torch.load(STATES / f"{step}.state")["lmlt_arch"]["best"]["Held"]["psnr"]["iter"] == 4

    if fault == "memory feed_data 1":
        for more in (["--auto_resume"], ["--force_yml", "name=unbroken"]):
            for rank in two_ranks("train", "-opt", file, *more):
                assert rank.finish() and rank.returncode == 0
        assert weight_gap(saved(), saved("unbroken")) == 0


def test_a_refusal_or_a_signal_on_one_rank_reaches_the_other(data):
    file = train_file(data, **RARE)
    first, second = two_ranks("train", "-opt", file)
    with first, second:
        first.read_until("l_pix")
        for rank in two_ranks("train", "-opt", file):
            assert "Another run is using" in rank.finish() and rank.returncode == 1
        os.kill(second.pid, signal.SIGTERM)
        assert "Stopped by SIGTERM" in first.finish() and "Traceback" not in second.finish()
    assert first.returncode == second.returncode == 128 + signal.SIGTERM
    assert [int(path.stem) for path in STATES.iterdir()] == logged_steps(first.text)[-1:]


def test_two_gpus_fail_together_and_go_on(data, device):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    file = train_file(data, num_gpu=int(device.type == "cuda"))
    for rank in two_ranks("train", "-opt", file, prelude=FAULT, FAULT="memory feed_data 0"):
        assert "iteration 5 is saved" in rank.finish() and rank.returncode == 1
    first, second = two_ranks("train", "-opt", file, "--auto_resume")
    assert logged_steps(first.finish() + second.finish()) == [6, 7, 8]
    assert first.returncode == second.returncode == 0
