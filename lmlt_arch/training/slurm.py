"""Lets the tasks of one Slurm step find each other, on nodes that they share with other jobs."""

import os
import socket
import subprocess
import time
import zlib
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch import distributed

# Below the ports that Linux hands out by itself, and below torchrun's 29500.
PORTS = range(20_000, 29_000)
TRIED_PORTS = 8  # from the first one on, since another job may hold it
ANSWER_SECONDS = 1  # what is silent for longer is another program, or is asked again
POLL_SECONDS = 0.2


def adopt_variables() -> None:
    """Sets those of torchrun's variables that the rest of the package reads."""
    env = os.environ
    env["RANK"] = env["SLURM_PROCID"]
    env["WORLD_SIZE"] = env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"]
    env["LOCAL_RANK"] = env.get("SLURM_LOCALID", env["RANK"])
    if "MASTER_ADDR" not in env:
        nodes = env.get("SLURM_STEP_NODELIST") or env["SLURM_NODELIST"]  # a step may have fewer
        command = ["scontrol", "show", "hostnames", nodes]
        env["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]


def meet(named_port: int | None, timeout: timedelta) -> Any:
    """Returns this step's key-value store, once all its tasks have joined.

    The first task opens the store at any free port. At the first free one of a few known ports, it
    tells each caller the step's name and where the store is. The other tasks only listen there, so
    they neither join nor disturb another job.
    """
    env = os.environ
    step = f"Slurm step {env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')} meets at port "
    own_port = PORTS[zlib.crc32(step.encode()) % len(PORTS)]
    first = int(env.get("MASTER_PORT") or named_port or own_port)
    ports = range(first, min(first + TRIED_PORTS, 2**16))
    deadline = time.monotonic() + timeout.total_seconds()
    if env["RANK"] == "0":
        store = distributed.TCPStore(env["MASTER_ADDR"], 0, is_master=True, timeout=timeout)
        with _listener(ports) as listener:
            _announce(listener, f"{step}{store.port}", store, deadline)
        return store
    port = _find_store(env["MASTER_ADDR"], ports, step, deadline)
    store = distributed.TCPStore(env["MASTER_ADDR"], port, timeout=timeout)
    store.add("joined", 1)
    return store


def _listener(ports: range) -> socket.socket:
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    for port in ports:
        with suppress(OSError):  # it is taken
            return socket.create_server(("", port), family=family, dualstack_ipv6=has_ipv6)
    raise RuntimeError(f"Ports {ports.start} to {ports.stop - 1} are taken. Set MASTER_PORT.")


def _announce(listener: socket.socket, line: str, store: Any, deadline: float) -> None:
    tasks = int(os.environ["WORLD_SIZE"])
    listener.settimeout(POLL_SECONDS)
    joined = store.add("joined", 1)
    while joined < tasks:
        if time.monotonic() > deadline:
            raise RuntimeError(f"Only {joined} of {tasks} tasks have come.")
        with suppress(OSError), listener.accept()[0] as caller:
            caller.sendall(f"{line}\n".encode())
        joined = store.add("joined", 0)


def _find_store(host: str, ports: range, step: str, deadline: float) -> int:
    while time.monotonic() < deadline:
        for port in ports:
            with suppress(OSError), socket.create_connection((host, port), ANSWER_SECONDS) as peer:
                line = peer.makefile(errors="replace").readline(200)
                if line.startswith(step):
                    return int(line.removeprefix(step))
        time.sleep(POLL_SECONDS)
    raise RuntimeError(f"The first task is not at {host}, ports {ports.start} to {ports.stop - 1}.")
