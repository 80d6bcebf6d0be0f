"""Peak memory and the first call's delay, measured in a process that has done nothing else."""

import copy
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from lmlt_arch.analysis.timing import alternate

_STATUS = Path("/proc/self/status")


@dataclass(frozen=True)
class Footprint:
    peak_bytes: int | None  # above start-up, with the input and output. None: not Linux or CUDA.
    first_call_seconds: float


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", _STATUS.read_text())[0])


@torch.no_grad()
def _measure(
    module: nn.Module, shape: tuple[int, ...], device: torch.device, threads: int
) -> Footprint:
    torch.set_num_threads(threads)
    module.to(device)
    readable = device.type == "cpu" and _STATUS.exists()
    before = _resident("VmRSS") if readable else 0
    images = torch.rand(shape, device=device)
    (seconds,) = alternate({"first": lambda: module(images)}, 1, device)["first"]
    if device.type == "cuda":
        return Footprint(torch.cuda.max_memory_allocated(device), seconds)
    return Footprint(_resident("VmHWM") - before if readable else None, seconds)


def footprint(module: nn.Module, shape: tuple[int, ...], device: torch.device) -> Footprint:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        on_cpu = copy.deepcopy(module).cpu()
        return process.submit(_measure, on_cpu, shape, device, torch.get_num_threads()).result()
