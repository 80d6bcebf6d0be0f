"""Turns `train.stages` into the options that hold in each span of iterations."""

from typing import NamedTuple

from lmlt_arch.config.schema import LOSS_KEYS, Options


class Stage(NamedTuple):
    iterations: range  # counted from 0
    options: Options  # as if the whole run had this stage's patch size, batch and losses


def stages_of(options: Options) -> list[Stage]:
    """The first stage is the file's own. Each later one keeps what it does not change."""
    train = options.train
    section = options.datasets["train"]
    found = [options]
    for stage in train.stages or ():
        changes = {"gt_size": stage.gt_size or section.gt_size}
        if stage.batch_size or stage.batch_size_per_gpu:
            changes |= stage.model_dump(include={"batch_size", "batch_size_per_gpu"})
        section = section.model_copy(update=changes)
        if stage.losses:
            train = train.model_copy(update=dict.fromkeys(LOSS_KEYS) | {"losses": stage.losses})
        datasets = options.datasets | {"train": section}
        found.append(options.model_copy(update={"datasets": datasets, "train_or_none": train}))
    starts = [0, *(stage.after_iter for stage in train.stages or ())]
    ends = [min(end, train.total_iter) for end in (*starts[1:], train.total_iter)]
    return [Stage(range(*span), each) for *span, each in zip(starts, ends, found, strict=True)]
