"""Several training sets as one."""

import bisect
import copy
import random
from typing import Any

from torch.utils.data import ConcatDataset

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.settings import digest
from lmlt_arch.data.base_dataset import SET_KEY, BaseDataset


class MixedDataset(ConcatDataset[Any]):
    """Without `weights`, a pass goes once through every set.

    With them, each sample comes from a set that is drawn by its weight. The loader seeds that draw.
    """

    def __init__(self, parts: list[Any], weights: list[float] | None) -> None:
        super().__init__(parts)
        self.parts = parts
        self.weights = weights
        self.images = sum(getattr(part, "images", len(part)) for part in parts)
        self.notes = [note for part in parts for note in getattr(part, "notes", ())]
        prints = [getattr(part, "fingerprint", None) for part in parts]
        self.fingerprint = digest(prints) if all(prints) else None
        levels = {getattr(part, "white_level", None) or 0 for part in parts} - {0}
        if len(levels) > 1:
            raise UserError(
                "datasets.train.white_level: this key is required. The values of the sets fit "
                f"different white levels: {sorted(levels)}."
            )
        self.white_level = max(levels, default=None)

    def __getitem__(self, index: int) -> Any:
        if self.weights is None:
            place = bisect.bisect(self.cumulative_sizes, index)
            sample = super().__getitem__(index)
        else:
            (place,) = random.choices(range(len(self.parts)), self.weights)
            sample = self.parts[place][random.randrange(len(self.parts[place]))]
        return sample | {SET_KEY: str(place)}

    def shares(self) -> list[float]:
        """Returns the share of the samples that comes from each set."""
        weights = self.weights or list(map(len, self.parts))
        return [weight / sum(weights) for weight in weights]


def parts_of(dataset: Any) -> list[Any]:
    return dataset.parts if isinstance(dataset, MixedDataset) else [dataset]


def is_ours(dataset: Any) -> bool:
    return isinstance(parts_of(dataset)[0], BaseDataset)  # all parts have the same type


def with_form(dataset: Any, as_integers: bool, with_clean: bool) -> Any:
    """Returns a copy of one of our sets whose samples have this form."""
    parts = list(map(copy.copy, parts_of(dataset)))
    for part in parts:
        part.as_integers = as_integers
        part.with_clean = with_clean
    return MixedDataset(parts, dataset.weights) if len(parts) > 1 else parts[0]
