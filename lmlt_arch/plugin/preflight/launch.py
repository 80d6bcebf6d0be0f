"""Joining the other processes of a torchrun or Slurm job."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

from lmlt_arch.common.errors import UserError
from lmlt_arch.plugin.options.option_file import Options

PATIENCE = timedelta(hours=2)  # the others wait while the first process validates


def detect(launcher: str) -> str:
    """Without this, each process of a job would start a run, and archive the others' folder."""
    if launcher != "none":
        return launcher
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return "pytorch"
    return "slurm" if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else "none"


def _adopt_slurm(port: int | None) -> None:
    environment = os.environ
    environment["RANK"] = environment["SLURM_PROCID"]
    environment["WORLD_SIZE"] = (
        environment.get("SLURM_STEP_NUM_TASKS") or environment["SLURM_NTASKS"]
    )
    environment["LOCAL_RANK"] = environment.get("SLURM_LOCALID", environment["RANK"])
    environment.setdefault("MASTER_PORT", str(port or 29500))
    if "MASTER_ADDR" not in environment:
        command = ["scontrol", "show", "hostnames", environment["SLURM_NODELIST"]]
        environment["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]


@contextmanager
def process_group(launcher: str, options: Options) -> Iterator[None]:
    launcher = detect(launcher)
    if launcher == "none":
        yield
        return
    needed, starter = ("SLURM_PROCID", "srun") if launcher == "slurm" else ("RANK", "torchrun")
    if needed not in os.environ:
        raise UserError(
            f"--launcher {launcher} needs {needed} set: start the command with {starter}."
        )
    if launcher == "slurm":
        _adopt_slurm(options["dist_params"]["port"])
    backend = "gloo"
    if options["num_gpu"] != 0 and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        backend = options["dist_params"]["backend"] or "nccl"
    distributed.init_process_group(backend, timeout=PATIENCE)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def highest(value: int) -> int:
    """The largest of every process's value. It returns once all have called it."""
    if not distributed.is_initialized():
        return value
    tensor = torch.tensor(value, device="cuda" if distributed.get_backend() == "nccl" else "cpu")
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return int(tensor)
