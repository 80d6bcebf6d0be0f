"""Joins the other processes of a torchrun or Slurm job, and ends together with them."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.config.schema import Options
from lmlt_arch.training import Request, slurm

TIMEOUT = timedelta(hours=2)  # the other processes wait while the first one validates
START = timedelta(minutes=3)  # within which a Slurm task finds the others, or torchrun answers
POLL_SECONDS = 0.2
NOTICE_SECONDS = 10
SAVE_SECONDS = 120

Value = TypeVar("Value", bound=Any)


class OtherProcessFailed(UserError):
    pass


class Stopped(SystemExit):
    """After a stop signal, every process raises this at the same iteration."""


def _gathered(value: Value) -> list[Value]:
    """Returns the values of all processes, once all have called it."""
    if not distributed.is_initialized():
        return [value]
    values = [value] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def barrier() -> None:
    """Returns once all processes have called it."""
    _gathered(None)  # torch's own barrier has to guess each process's GPU


def highest(value: Value) -> Value:
    return max(_gathered(value))


def lowest(value: Value, key: Callable[[Value], Any] = lambda value: value) -> Value:
    return min(_gathered(value), key=key)


def processes_on_this_machine() -> int:
    return _gathered(socket.gethostname()).count(socket.gethostname())


class Job:
    """Tells this process of another's failure. Without a launcher, there is no `store`."""

    def __init__(self, store: Any = None) -> None:
        self.store = store
        self.message = ""
        self.over = threading.Event()
        self.parent = os.getppid()
        if store is not None:
            threading.Thread(target=self._watch, daemon=True).start()

    def failure_behind(self, error: BaseException) -> OtherProcessFailed | None:
        """Returns another process's failure, if that is what caused this error."""
        if isinstance(error, UserError):  # it names its own cause
            return None
        with suppress(RuntimeError):  # the store has ended with the first process
            self._poll()
        return OtherProcessFailed(self.message) if self.message else None

    def report(self, error: BaseException) -> None:
        """Tells the others why this process stops, unless one of them has failed first."""
        cause = str(error) if isinstance(error, UserError) else first_line(error)
        cause = cause if isinstance(error, Exception) else "it was interrupted."
        self.over.set()
        with suppress(RuntimeError):
            message = f"Rank {distributed.get_rank()} stopped the job: {cause}"
            self.store.compare_set("failure", "", message.encode(errors="replace").decode())
            time.sleep(5 * POLL_SECONDS)  # the store may end with this process

    def _poll(self) -> None:
        if self.store is not None and not self.message and self.store.check(["failure"]):
            self.message = self.store.get("failure").decode()

    def _watch(self) -> None:
        """Under NCCL, the main thread would wait for hours for a process that has left."""
        under_torchrun = distributed.is_torchelastic_launched()
        with suppress(RuntimeError):  # the store has ended
            while not (self.message or self.over.wait(POLL_SECONDS)):
                if under_torchrun and os.getppid() != self.parent:
                    break
                self._poll()
        if under_torchrun and not (self.message or self.over.is_set()):
            # A signal that torchrun does not pass on, such as SIGUSR1, ends it and leaves us.
            _say("torchrun has ended, so this process stops as on SIGTERM.")
            signal.raise_signal(signal.SIGTERM)
        if not self.over.wait(NOTICE_SECONDS if self.message else SAVE_SECONDS):
            _say(self.message or "The first process of the job has ended.")
            os._exit(1)


def _say(message: str) -> None:
    with suppress(OSError):
        print(f"basicsr: {message}", file=sys.stderr, flush=True)


@contextmanager
def joined(request: Request, options: Options) -> Iterator[Job]:
    launcher = request.launcher or _detect_launcher(request.runs and request.is_train is not None)
    if launcher == "none":
        yield Job()
        return
    job = Job(_init_process_group(launcher, options))
    stopped = None
    try:
        try:
            yield job
        except Stopped as stop:
            stopped = stop
        barrier()  # a launcher ends the job when one process leaves, so all finish saving first
    except BaseException as error:  # the group stays: under NCCL, destroying it waits for the rest
        theirs = job.failure_behind(error)
        job.report(error)
        if theirs:
            raise theirs from None
        raise
    job.over.set()
    distributed.destroy_process_group()
    if stopped:
        raise stopped


def _detect_launcher(starts_a_run: bool) -> str:
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return "pytorch"
    # An interactive shell has its step's variables too, but no other task runs its commands.
    in_a_step = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    return "slurm" if in_a_step and starts_a_run and not os.isatty(0) else "none"


def _init_process_group(launcher: str, options: Options) -> Any:
    """Returns the key-value store through which the processes have met."""
    needed, starter = ("SLURM_PROCID", "srun") if launcher == "slurm" else ("RANK", "torchrun")
    if needed not in os.environ:
        raise UserError(f"--launcher {launcher} needs {needed} set: start it with {starter}.")
    alone = "To run in this process alone, pass --launcher none."
    if launcher == "slurm":
        slurm.adopt_variables()
        if os.environ["RANK"] == "0":
            print(f"Waiting for all {os.environ['WORLD_SIZE']} Slurm tasks. {alone}", flush=True)
    backend = "gloo"
    if options.num_gpu != 0 and torch.cuda.is_available():
        backend = options.dist_params.backend or "nccl"
        gpus = torch.cuda.device_count()
        if backend == "nccl" and not distributed.is_nccl_available():
            print("This torch has no NCCL, as on Windows, so gloo is used.", file=sys.stderr)
            backend = "gloo"
        if backend == "nccl" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > gpus > 1:
            raise UserError(f"This machine has {gpus} GPUs. Lower --nproc_per_node to that.")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    try:
        if launcher == "slurm":
            store = slurm.meet(options.dist_params.port, START)
        else:
            is_up = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # torchrun's store
            store, *_ = next(distributed.rendezvous("env://", timeout=START if is_up else TIMEOUT))
    except RuntimeError as error:
        raise UserError(f"The job's processes did not meet. {first_line(error)}\n{alone}") from None
    store.set_timeout(TIMEOUT)
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    # torchrun's store outlives its processes, so each attempt gets keys of its own.
    prefix = f"lmlt_arch {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    store = distributed.PrefixStore(f"{prefix} {store.add(f'{prefix} {rank}', 1)}", store)
    distributed.init_process_group(
        backend, timeout=TIMEOUT, store=store, rank=rank, world_size=size
    )
    return store
