"""Training data as a function of the seed and the step alone.

So a resumed run needs no stored random state, and the number of workers changes nothing.
"""

import random
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from basicsr.utils import set_random_seed
from torch.utils.data import Dataset

from lmlt_arch.common.custom_code import Imports
from lmlt_arch.common.errors import UserError, cause_of
from lmlt_arch.common.memory import is_out_of_memory
from lmlt_arch.common.signals import STOP_SIGNALS
from lmlt_arch.config.option_file import Options
from lmlt_arch.images.opencv import cv2


def seed_for(*counters: int) -> int:
    return int(np.random.SeedSequence(counters).generate_state(1)[0])


def seed_step(opt: Options, step: int) -> None:
    """For what a model draws at random as it takes that step, counted from 1."""
    set_random_seed(seed_for(opt["manual_seed"], 2, step, opt["rank"]))


@dataclass
class IterationSampler:
    """One shuffled pass after another. Each step, every rank takes the next `batch` draws."""

    images: int
    batch: int
    rank: int
    world_size: int
    seed: int
    steps: range  # those still to take, counted from 0
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.steps) * self.batch

    def __iter__(self) -> Iterator[tuple[int, int]]:
        shuffled_pass, order = -1, np.empty(0, int)
        for step in self.steps:
            first = (step * self.world_size + self.rank) * self.batch
            for draw in range(first, first + self.batch):
                this_pass, position = divmod(draw, self.images)
                if this_pass != shuffled_pass:
                    shuffled_pass = this_pass
                    order = np.random.default_rng([self.seed, this_pass]).permutation(self.images)
                yield int(order[position]), seed_for(self.seed, 1, draw)


class Seeded(Dataset[Any]):
    """Seeds each sample's crop and flips. A spawned worker imports the plugin to unpickle it."""

    def __init__(self, dataset: Any) -> None:
        self.imports, self.dataset = Imports(), dataset  # unpickled in this order

    def __getitem__(self, draw: Any) -> Any:
        index, seed = draw
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            return self.dataset[index]
        # An error is returned. Raised in a worker, it would arrive as the text of a traceback.
        except UserError as error:
            return UserError(f"{error}\nMend or remove it.")
        except Exception as error:
            if is_out_of_memory(error):
                raise
            paths = getattr(self.dataset, "paths", None)  # BasicSR's sets keep such a list
            sample = paths[index] if isinstance(paths, list) and index < len(paths) else index
            cause = f"{type(error).__name__}: {cause_of(error)}"
            return UserError(f"Reading the training sample {sample} failed. {cause}")


def start_worker(_: int) -> None:
    cv2.setNumThreads(0)  # the other cores have workers of their own
    for number in STOP_SIGNALS:  # they reach every process, and the main one decides when to stop
        signal.signal(number, signal.SIG_IGN)
