import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from forked import Forked
from helpers import free_port, process, saved, train_file, weight_gap

SGD = {"train__optim_g": {"type": "SGD", "lr": 0.1}}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

RECORDER = """
import os, sys, torch
from lmlt_arch.cli import main
from lmlt_arch.models.sr_model import SRModel
step, seen = SRModel.optimize_parameters, []
def recorded(model, current_iter):
    step(model, current_iter)
    seen.append(model.lq)
    torch.save({"seen": seen, "params": model.net_g.module.state_dict()}, os.environ["RANK"])
SRModel.optimize_parameters = recorded
sys.exit(main())
"""


def torchrun(*words):
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", *address, *words]


@pytest.mark.slow
def test_two_ranks_see_different_data_and_equal_one_run_of_twice_the_batch(data, basicsr):
    Path("record.py").write_text(RECORDER)
    file = train_file(data, train__micro_batch_size=1, **SGD)
    process(*torchrun("record.py", "train", "-opt", file), env=os.environ | LOOPBACK)
    first = torch.load("0")
    second = torch.load("1")
    assert not any(map(torch.equal, first["seen"], second["seen"]))
    assert weight_gap(first, second) == 0
    assert [path.name for path in Path("experiments").iterdir()] == ["run"]
    basicsr(
        "train", "-opt", train_file(data, name="one", datasets__train__batch_size_per_gpu=4, **SGD)
    )
    assert weight_gap(saved(), saved("one")) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_preempted_job_saves_and_goes_on_under_the_other_launch_form(name, data):
    """SIGUSR1 ends torchrun, which passes it on to nobody."""
    file = train_file(data, steps=10_000, logger__save_checkpoint_freq=10_000, manual_seed=None)
    command = torchrun(
        "--no-python", Path(sys.executable).with_name("basicsr"), "train", "-opt", file
    )
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | LOOPBACK
    ) as job:
        assert any("l_pix" in line for line in job.stderr)
        job.send_signal(getattr(signal, name))
        assert "Stopped by SIG" in job.stderr.read()  # it ends when every process has left
    (state,) = Path("experiments/run/training_states").iterdir()
    end = int(state.stem) + 2
    more = ["train", "-opt", file, "--auto_resume", "--force_yml", f"train:total_iter={end}"]
    process(*torchrun("-m", "lmlt_arch", *more), env=os.environ | LOOPBACK)
    assert weight_gap(saved(), saved(step=end)) == 0


def slurm_task(job, rank, file, **variables):
    step = {"SLURM_JOB_ID": job, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    variables |= step | LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "SLURM_PROCID": rank}
    task = Forked("train", "-opt", file, "--local-rank=0", **variables)
    if rank == "0":
        task.read_until("Waiting for all 2 Slurm tasks")
    return task


@pytest.mark.slow
@pytest.mark.parametrize("ports", ["their own", "the same"])
def test_two_slurm_jobs_on_one_node_keep_apart(ports, data, basicsr):
    """Both first tasks are waiting when the others come, and those come in the other order."""
    files = {
        job: train_file(data, f"{job}.yml", name=job, manual_seed=int(job), **SGD) for job in "78"
    }
    with socket.create_server(("127.0.0.1", 0)) as another_program:
        taken = str(another_program.getsockname()[1])
        variables = {"MASTER_PORT": taken} if ports == "the same" else {}
        order = ["70", "80", "81", "71"]
        tasks = [slurm_task(job, rank, files[job], **variables) for job, rank in order]
        logs = [task.finish() for task in tasks]
    assert [task.returncode for task in tasks] == [0] * 4, logs
    assert "in 2 processes, with a total batch of 4 (2 x 2)" in logs[0] and "l_pix" not in logs[3]
    for job, file in files.items():
        alone = ["name=alone", "datasets:train:batch_size_per_gpu=4"]
        basicsr("train", "-opt", file, "--force_yml", *alone)
        assert weight_gap(saved(job), saved("alone")) < 1e-5


def test_launcher_none_keeps_a_slurm_task_to_itself(data, basicsr, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "1")
    log = basicsr("train", "-opt", train_file(data), "--launcher", "none")
    assert "World size (gpu number): 1" in log and saved()


def test_a_launcher_that_is_not_there_is_explained(data, basicsr):
    assert "torchrun" in basicsr.refuses("train", "-opt", train_file(data), "--launcher", "pytorch")
