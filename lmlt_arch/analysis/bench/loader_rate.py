"""Measures how fast a run's loader delivers when there is no network to wait for."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from lmlt_arch.data.bicubic import downscale
from lmlt_arch.data.cutting import TILE
from lmlt_arch.data.paired_dataset import PairedDataset
from lmlt_arch.data.writers import Entry
from lmlt_arch.engine.timing import clock
from lmlt_arch.images.reading import read_image
from lmlt_arch.training.loader import training_batches
from lmlt_arch.training.plan import Plan

SECONDS = 10
DECODED_IMAGES = 16


def patches_per_second(plan: Plan, seconds: float = SECONDS) -> float:
    """Returns the rate at which patches arrive on the run's device, as float32."""
    total = max(plan.options.train.total_iter, 20)
    train = plan.options.train.model_copy(update={"total_iter": total, "stages": None})
    plan = replace(plan, options=plan.options.model_copy(update={"train_or_none": train}))
    with training_batches(plan, range(total), plan.device) as batches:
        next(batches)  # starting the workers is not part of the rate
        return plan.batch * _rate(batches, seconds, plan.device)


def decodes_per_second(plan: Plan, seconds: float = SECONDS / 5) -> float | None:
    """Returns a baseline: how often one core decodes a 480x480 PNG with its x2 input."""
    dataset = plan.datasets["train"]
    if not isinstance(dataset, PairedDataset):
        return None
    pairs = []
    for key, _ in dataset.paths[:: len(dataset) // DECODED_IMAGES + 1]:
        photo = dataset.reader.read(key).in_8_bits().rgb()
        top, left = (max(side - TILE, 0) // 2 for side in photo.shape[:2])
        tile = photo[top : top + TILE, left : left + TILE]
        tile = np.pad(tile, [(0, TILE - side) for side in tile.shape[:2]] + [(0, 0)], "symmetric")
        pairs.append([Entry.png(key, image).content for image in (tile, downscale(tile, 2))])
    decoded = ([read_image(png) for png in pair] for pair in itertools.cycle(pairs))
    limited = itertools.islice(decoded, plan.options.train.total_iter)
    return _rate(limited, seconds, torch.device("cpu"))


def _rate(items: Iterator[object], seconds: float, device: torch.device) -> float:
    start = clock(device)
    count = 0
    for _ in items:
        count += 1
        if time.perf_counter() - start > seconds:
            break
    return count / (clock(device) - start)
