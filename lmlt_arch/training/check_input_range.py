"""All sets of a run must scale their images as the network is, or was, trained."""

from dataclasses import replace
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.option_file import Options
from lmlt_arch.config.schema import CHECKED_SETS
from lmlt_arch.images.depth import FULL_RANGE
from lmlt_arch.training.resume import Resume
from lmlt_arch.weights.checkpoints import Checkpoint
from lmlt_arch.weights.input_range import InputRange
from lmlt_arch.weights.run_records import training_record


def known_input_range(
    opt: Options, checkpoint: Checkpoint | None, resume: Resume | None
) -> InputRange:
    """How the network takes its images, as far as that is known before they are read."""
    recorded = InputRange.read(training_record(checkpoint) if checkpoint else {})
    if not opt["is_train"]:
        return recorded
    stated = InputRange.read(opt["datasets"]["train"])
    if resume and not stated.white_level:
        # An older run took 65,535 for white, whatever its values were.
        return replace(stated, white_level=FULL_RANGE if resume.is_older else recorded.white_level)
    return stated


def share_input_range(opt: Options, trained: InputRange) -> None:
    """Gives the network's `mean`, `std` and stated white level to the sets that have none."""
    for key, section in opt["datasets"].items():
        own = InputRange.read(section)
        if trained.normalizes and own.normalizes and not _normalize_alike(own, trained):
            raise UserError(
                f"datasets.{key}: the network takes images with mean {trained.mean} and std "
                f"{trained.std}. Remove this set's own, and it gets those."
            )
        if section["type"] in CHECKED_SETS:
            if trained.normalizes:
                section |= {"mean": trained.mean, "std": trained.std}
            if opt["is_train"]:
                section["white_level"] = own.white_level or trained.white_level


def _normalize_alike(first: InputRange, second: InputRange) -> bool:
    return (first.mean, first.std) == (second.mean, second.std)


def check_white_levels(opt: Options, datasets: dict[str, Any], trained: int | None) -> None:
    """A set that is dimmer than the training set may be another sensor's, or just be dim."""
    for key, dataset in datasets.items():
        found, stated = getattr(dataset, "white_level", None), opt["datasets"][key]["white_level"]
        if trained and found and not stated and found != trained:
            raise UserError(
                f"datasets.{key}.white_level: this key is required. The set's values fit a white "
                f"level of {found}, but the network is trained with one of {trained}."
            )
