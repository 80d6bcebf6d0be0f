"""Timing that holds up on a machine whose speed drifts."""

import time
from collections.abc import Callable, Mapping

import torch

from lmlt_arch.engine.devices import synchronize

SETTLE_SECONDS = 0.05


def clock(device: torch.device) -> float:
    synchronize(device)
    return time.perf_counter()


def alternate(
    contenders: Mapping[str, Callable[[], object]], rounds: int, device: torch.device
) -> dict[str, list[float]]:
    """Returns each call's seconds. The contenders take turns, so that drift affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            if len(contenders) > 1:  # a runtime's threads spin for a while after it returns
                time.sleep(SETTLE_SECONDS)
            start = clock(device)
            call()
            times[name].append(clock(device) - start)
    return times
