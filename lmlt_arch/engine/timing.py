"""Timing that holds up on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from lmlt_arch.engine.devices import synchronize

SETTLE_SECONDS = 0.05
RACE_ROUNDS = 5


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


def seconds_per_call(call: Callable[[], object], calls: int, device: torch.device) -> float:
    """Queues the calls one after another, as a run would, and waits only for the last."""
    start = clock(device)
    for _ in range(calls):
        call()
    return (clock(device) - start) / calls


def race(
    contenders: Sequence[Callable[[], object]], seconds: float, device: torch.device
) -> list[float]:
    """Warms the contenders up, and lets them take turns for about that long. Returns medians."""
    for call in contenders:
        call()
    times = [[seconds_per_call(call, 1, device)] for call in contenders]
    calls_in_all = int(seconds / sum(own[0] for own in times))  # of each contender
    calls_per_turn = max(calls_in_all // RACE_ROUNDS, 1)
    for _ in range(min(calls_in_all, RACE_ROUNDS)):
        for own, call in zip(times, contenders, strict=True):
            own.append(seconds_per_call(call, calls_per_turn, device))
    return [statistics.median(own) for own in times]
