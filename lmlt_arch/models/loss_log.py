"""The losses of recent iterations. They stay on the device, as reading one waits for the GPU."""

import functools
import math
from collections import UserDict
from collections.abc import Callable

import torch
from torch import Tensor


class RecentLosses:
    def __init__(self, device: torch.device) -> None:
        self.unread: list[tuple[int, list[str], Tensor]] = []
        self.diverged = torch.zeros((), dtype=torch.bool, device=device)  # once set, it stays
        self.first_fault: tuple[int, str, float] | None = None

    def add(self, iteration: int, names: list[str], values: Tensor) -> None:
        self.unread.append((iteration, names, values))
        self.diverged |= ~values.isfinite().all().to(self.diverged.device)

    def first_not_finite(self) -> tuple[int, str, float] | None:
        """Returns the iteration, name and value of the first loss that was not finite."""
        if self.unread and not self.first_fault:
            labels = [(iteration, name) for iteration, names, _ in self.unread for name in names]
            values = torch.cat([values for _, _, values in self.unread]).tolist()
            pairs = zip(labels, values, strict=True)
            self.first_fault = next(((*at, v) for at, v in pairs if not math.isfinite(v)), None)
        self.unread.clear()
        return self.first_fault


class LazyLosses(UserDict[str, float]):
    """A model's `log_dict`, which is read from the device only when it is first used."""

    def __init__(self, read: Callable[[], dict[str, float]]) -> None:
        self.read = read

    @functools.cached_property
    def data(self) -> dict[str, float]:  # type: ignore[override]
        return self.read()

    def copy(self) -> dict[str, float]:  # type: ignore[override]
        return dict(self)
