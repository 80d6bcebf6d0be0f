"""Timing on a machine whose speed drifts."""

import time
from collections.abc import Callable, Mapping

import torch

SETTLE_SECONDS = 0.05


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def alternate(
    contenders: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, list[float]]:
    """Seconds per call. Warm contenders take turns, so that drift falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            if len(contenders) > 1:  # a runtime's threads spin for a while after it returns
                time.sleep(SETTLE_SECONDS)
            start = clock()
            call()
            times[name].append(clock() - start)
    return times
