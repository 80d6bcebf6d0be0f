"""Measures peak memory and the time of the first call, in a fresh process."""

import copy
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from lmlt_arch.common.memory import process_bytes
from lmlt_arch.config.user_classes import Imports
from lmlt_arch.engine.timing import alternate

# On CUDA the fast path takes PyTorch's operators, then compiles, and then captures a graph.
SETTLING_CALLS = 3
Result = TypeVar("Result")


@dataclass(frozen=True)
class Footprint:
    peak_bytes: int | None  # above start-up, with the input and output
    first_call_seconds: float


def in_fresh_process(work: Callable[..., Result], *arguments: Any) -> Result:
    before = set(multiprocessing.active_children())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), id, (Imports(),)) as process:
        future = process.submit(work, *arguments)
        try:
            return future.result()
        finally:
            if not future.done():  # interrupted: leaving would wait for minutes of compiling
                for child in set(multiprocessing.active_children()) - before:
                    child.kill()


class Peak:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        is_known = device.type == "cpu" and sys.platform == "linux"
        self.before = process_bytes("VmRSS") if is_known else None

    def restart(self) -> None:
        """Forgets a GPU's peak so far."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)

    def bytes(self, reserved: bool = False) -> int | None:
        """Returns None except on Linux or CUDA. A CUDA graph's memory counts only as `reserved`."""
        if self.device.type == "cuda":
            read = torch.cuda.max_memory_reserved if reserved else torch.cuda.max_memory_allocated
            return read(self.device)
        return None if self.before is None else process_bytes("VmHWM") - self.before


@torch.no_grad()
def _measure(
    module: nn.Module, shape: tuple[int, ...], device: torch.device, threads: int
) -> Footprint:
    torch.set_num_threads(threads)
    module.to(device)
    peak = Peak(device)
    images = torch.rand(shape, device=device)
    (seconds,) = alternate({"first": lambda: module(images)}, 1, device)["first"]
    if device.type == "cuda":  # the peak is that of the capture, whose memory the timed calls use
        for _ in range(SETTLING_CALLS - 2):
            module(images)
        torch.cuda.reset_peak_memory_stats(device)
        module(images)
    return Footprint(peak.bytes(), seconds)


def footprint(module: nn.Module, shape: tuple[int, ...], device: torch.device) -> Footprint:
    on_cpu = copy.deepcopy(module).cpu()
    return in_fresh_process(_measure, on_cpu, shape, device, torch.get_num_threads())
