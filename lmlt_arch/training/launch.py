"""Joining the other processes of a torchrun or Slurm job."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.config.option_file import Options
from lmlt_arch.training.job import PATIENCE, Alone, Job, Stopped
from lmlt_arch.training.request import Request

SLURM_START = timedelta(minutes=3)  # within which all tasks of a step reach this point


def detect(starts_a_run: bool) -> str:
    """Without this, each process of a job would start a run of its own."""
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return "pytorch"
    # An interactive shell has its step's variables too, but no other task runs its commands.
    in_a_step = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    return "slurm" if in_a_step and starts_a_run and not os.isatty(0) else "none"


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


def _meet_slurm_tasks() -> Options:
    """The arguments with which `init_process_group` takes the tasks that have met."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    alone = "To run in this process alone, pass --launcher none."
    if rank == 0:
        print(f"Waiting for all {size} Slurm tasks. {alone}", file=sys.stderr, flush=True)
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        store = distributed.TCPStore(*address, size, is_master=rank == 0, timeout=SLURM_START)
    except RuntimeError as error:
        raise UserError(
            f"The {size} Slurm tasks did not meet. {first_line(error)}\n{alone}"
        ) from None
    store.set_timeout(PATIENCE)
    return {"store": store, "rank": rank, "world_size": size}


@contextmanager
def joined(request: Request, options: Options) -> Iterator[Alone]:
    launcher = request.launcher or detect(request.runs and request.training is not None)
    if launcher == "none":
        yield Alone()
        return
    job = _join(launcher, options)
    try:
        yield job
        job.finish()
    except Stopped:
        job.finish()
        distributed.destroy_process_group()
        raise
    except BaseException as error:  # the group stays: under NCCL, destroying it waits for the rest
        theirs = None if isinstance(error, UserError) else job.failure()
        job.fail(_summary(error))
        if theirs:
            raise theirs from None
        raise
    distributed.destroy_process_group()


def _summary(error: BaseException) -> str:
    if not isinstance(error, Exception):
        return "it was interrupted."
    return str(error) if isinstance(error, UserError) else first_line(error)


def _join(launcher: str, options: Options) -> Job:
    needed, starter = ("SLURM_PROCID", "srun") if launcher == "slurm" else ("RANK", "torchrun")
    if needed not in os.environ:
        raise UserError(
            f"--launcher {launcher} needs {needed} set: start the command with {starter}."
        )
    if launcher == "slurm":
        _adopt_slurm(options["dist_params"]["port"])
    backend = "gloo"
    if options["num_gpu"] != 0 and torch.cuda.is_available():
        backend, gpus = options["dist_params"]["backend"] or "nccl", torch.cuda.device_count()
        if backend == "nccl" and not distributed.is_nccl_available():
            print("This torch has no NCCL, as on Windows, so gloo is used.", file=sys.stderr)
            backend = "gloo"
        if backend == "nccl" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > gpus > 1:
            raise UserError(f"This machine has {gpus} GPUs. Lower --nproc_per_node to that.")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    tasks = _meet_slurm_tasks() if launcher == "slurm" else {}
    distributed.init_process_group(backend, timeout=PATIENCE, **tasks)
    # torchrun's store outlives its processes, so each attempt has keys of its own.
    store, rank = distributed.distributed_c10d._get_default_store(), distributed.get_rank()
    prefix = f"lmlt_arch {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    prefix += f" {store.add(f'{prefix} joined {rank}', 1)}"
    return Job(distributed.PrefixStore(prefix, store), rank, distributed.get_world_size())
