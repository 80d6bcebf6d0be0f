"""Makes the training data a function of the seed and the iteration alone.

So a resumed run needs no stored random state, and the number of workers changes nothing.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from basicsr.utils import set_random_seed
from torch.utils.data import Dataset

from lmlt_arch.common.errors import UserError, cause_of
from lmlt_arch.common.memory import is_out_of_memory
from lmlt_arch.config.run_config import RunConfig
from lmlt_arch.config.user_classes import Imports


def _seed_for(*counters: int) -> int:
    return int(np.random.SeedSequence(counters).generate_state(1)[0])


def seed_iteration(config: RunConfig, iteration: int) -> None:
    """Seeds what the model draws at random in that iteration, such as dropout masks."""
    set_random_seed(_seed_for(config.seed, 2, iteration, config.rank))


@dataclass
class IterationSampler:
    """Shuffles one pass after another. In each iteration, every rank takes the next `batch`."""

    images: int
    batch: int
    rank: int
    world_size: int
    seed: int
    iterations: range  # those still to come, counted from 0
    offset: int = 0  # added to the number of each draw, so that stages go on from each other

    def __len__(self) -> int:
        return len(self.iterations) * self.batch

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Yields the index of each sample, with the seed for its crop and degradations."""
        shuffled_pass = -1
        order = np.empty(0, int)
        for iteration in self.iterations:
            first = self.offset + (iteration * self.world_size + self.rank) * self.batch
            for draw in range(first, first + self.batch):
                this_pass, position = divmod(draw, self.images)
                if this_pass != shuffled_pass:
                    shuffled_pass = this_pass
                    order = np.random.default_rng([self.seed, this_pass]).permutation(self.images)
                yield int(order[position]), _seed_for(self.seed, 1, draw)


class SeededDataset(Dataset[Any]):
    """Seeds the generators before each sample. It returns an error instead of raising it, since
    a worker's exception would reach the main process as the text of a traceback."""

    def __init__(self, dataset: Any) -> None:
        self.imports = Imports()  # first, since a spawned worker unpickles in this order
        self.dataset = dataset

    def __getitem__(self, draw: Any) -> Any:
        index, seed = draw
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            return self.dataset[index]
        except UserError as error:
            return UserError(f"{error}\nRepair or remove it.")
        except Exception as error:
            if is_out_of_memory(error):
                raise
            paths = getattr(self.dataset, "paths", None)  # BasicSR's sets keep such a list
            sample = paths[index] if isinstance(paths, list) and index < len(paths) else index
            cause = f"{type(error).__name__}: {cause_of(error)}"
            return UserError(f"Reading the training sample {sample} failed. {cause}")
