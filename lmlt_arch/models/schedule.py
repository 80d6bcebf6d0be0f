"""Makes the learning rate a function of the options, the iteration and the validation scores.

BasicSR steps its schedulers from the previous learning rate. That carries the warm-up into
MultiStepLR permanently, and an old schedule into a resumed run.
"""

import warnings
from copy import deepcopy
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau


class Schedule:
    """Steps a new scheduler to any position. A resumed run replays the steps that it has taken."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.position = 0
        self.rates = self._rates_of(scheduler)
        self.start = deepcopy(scheduler.state_dict()), self.rates

    @staticmethod
    def _rates_of(scheduler: Any) -> list[float]:
        return [group["lr"] for group in scheduler.optimizer.param_groups]

    def _set(self, rates: list[float]) -> None:
        for group, rate in zip(self.scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def move_to(self, iteration: int, warmup_iter: int, scores: dict[int, float]) -> None:
        """Sets the learning rates of that iteration. `scores` are by the iteration they follow."""
        if iteration - 1 < self.position:
            self.scheduler.load_state_dict(deepcopy(self.start[0]))
            self.position = 0
            self.rates = self.start[1]
        self._set(self.rates)
        if self.position == 0:  # torch takes a replay for a step that comes before the optimizer's
            warnings.filterwarnings("ignore", r".*`lr_scheduler\.step\(\)`", UserWarning)
        while self.position < iteration - 1:
            self.position += 1
            if not isinstance(self.scheduler, ReduceLROnPlateau):
                self.scheduler.step()
            elif self.position in scores:
                self.scheduler.step(scores[self.position])
        self.rates = self._rates_of(self.scheduler)
        if iteration < warmup_iter:
            groups = zip(self.scheduler.optimizer.param_groups, self.rates, strict=True)
            self._set([g.get("initial_lr", rate) / warmup_iter * iteration for g, rate in groups])
