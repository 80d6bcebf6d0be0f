"""Builds the data sets of a run, and checks that they suit the network and the metrics."""

from pathlib import Path
from typing import Any

from basicsr.data.paired_image_dataset import PairedImageDataset
from basicsr.data.single_image_dataset import SingleImageDataset
from basicsr.utils.registry import DATASET_REGISTRY
from torch import nn

from lmlt_arch.common.errors import UserError, as_user_error, error_context
from lmlt_arch.config.components import look_up
from lmlt_arch.config.run_config import RunConfig
from lmlt_arch.config.schema import (
    DEGRADED_SET,
    KNOWN_MODELS,
    KNOWN_SETS,
    LOCATION_KEYS,
    DatasetOptions,
    Options,
)
from lmlt_arch.data.base_dataset import BaseDataset, SingleDataset
from lmlt_arch.data.degraded_dataset import DegradedDataset
from lmlt_arch.data.mixed_dataset import MixedDataset
from lmlt_arch.data.paired_dataset import PairedDataset
from lmlt_arch.data.realesrgan_sets import REALESRGAN_SETS, build_realesrgan_set
from lmlt_arch.engine.geometry import Geometry
from lmlt_arch.families import family_of_class
from lmlt_arch.metrics.known import check_size, needs_ground_truth
from lmlt_arch.recipes.table import PREPARE_DIV2K
from lmlt_arch.weights.building import check_scale
from lmlt_arch.weights.input_range import InputRange

MAX_PROBE_SIDE = 256


def check_geometry(network: nn.Module, options: Options) -> Geometry | None:
    """Returns None for a network that another model or data set may feed more than an image."""
    train = options.datasets.get("train")
    family = family_of_class(type(network))
    side = (train and train.gt_size or 0) // options.scale
    known = {key: s for key, s in options.datasets.items() if s.type in KNOWN_SETS}
    try:
        geometry = check_scale(network, options, side if side <= MAX_PROBE_SIDE else None)
    except UserError:
        if options.model_type in KNOWN_MODELS and (family or known == options.datasets):
            raise
        return None
    if options.model_type not in KNOWN_MODELS:
        return geometry
    for key, section in options.datasets.items():
        if section.color == "y" and family and geometry.channels == 3:
            raise UserError(
                f"datasets.{key}.color: y gives one channel, and {family.name} takes three. Set "
                "network_g.in_chans to 1 or, only to score the luma, the metric's test_y_channel."
            )
        if key in known and geometry.channels not in (1, 3):
            raise UserError(
                f"datasets.{key}: {section.type} gives one or three channels, and network_g "
                f"takes {geometry.channels}. That needs a data set of your own, in custom/."
            )
    return geometry


def missing_sets(config: RunConfig, notes: list[str]) -> list[str]:
    """Returns a message for each absent set. A test skips absent sets as long as one is left."""
    sections = config.options.datasets
    absent: dict[str, str] = {}
    for key, section in sections.items():
        for part in section.parts:
            for root in map(Path, filter(None, (part.dataroot_gt, part.dataroot_lq))):
                if not (root.is_dir() if part.type in KNOWN_SETS else root.exists()):
                    remedy = _remedy(root, Path(part.dataroot_gt or ""), config.options.scale)
                    absent.setdefault(key, f"there is no folder {root}. {remedy}")
    if config.is_train:
        return [f"datasets.{key}: {text}" for key, text in absent.items()]
    if len(absent) == len(sections):
        return [f"No test set is present: {next(iter(absent.values()))}"]
    notes += [f"Skipping {sections.pop(key).name}: {text}" for key, text in absent.items()]
    return []


def _remedy(path: Path, gt: Path, scale: int) -> str:
    """Returns the command that makes the missing `path`."""
    if gt.name == "HR" and gt.is_dir():
        return f"Run: basicsr prepare {gt} --out {gt.parent} --scale {scale}"
    if "Manga109" in path.parts:
        return (
            f"Its makers give it out on request. Then run: basicsr prepare SCANS --out {gt.parent}"
        )
    if "benchmark" in path.parts:
        return "Run: basicsr download benchmark"
    if path.parent == Path("datasets/DIV2K"):
        return f"Run: basicsr download DIV2K && {PREPARE_DIV2K}{' --force' if gt.exists() else ''}"
    flag = " --lmdb" if path.suffix == ".lmdb" else ""
    return f"To make it from photos, run: basicsr prepare PHOTOS --out {gt.parent}{flag}"


def share_input_range(config: RunConfig, trained: InputRange) -> None:
    """Gives the network's `mean`, `std` and stated white level to the sets that have none."""
    for key, section in config.options.datasets.items():
        own = (section.mean or None, section.std or None)
        if trained.normalizes and any(own) and own != (trained.mean, trained.std):
            raise UserError(
                f"datasets.{key}: the network takes images with mean {trained.mean} and std "
                f"{trained.std}. Remove this set's own, and it gets those."
            )
        if section.type in KNOWN_SETS and trained.normalizes:
            section.mean = trained.mean
            section.std = trained.std
        if section.type in KNOWN_SETS and config.is_train:
            section.white_level = section.white_level or trained.white_level


def check_white_levels(options: Options, datasets: dict[str, Any], trained: int | None) -> None:
    """A set that is dimmer than the training set may be from another sensor, or just be dim."""
    for key, dataset in datasets.items():
        found = getattr(dataset, "white_level", None)
        if trained and found and found != trained and not options.datasets[key].white_level:
            raise UserError(
                f"datasets.{key}.white_level: this key is required. The set's values fit a white "
                f"level of {found}, but the network is trained with one of {trained}."
            )


def build_dataset(config: RunConfig, key: str, notes: list[str]) -> Any:
    section = config.options.datasets[key]
    parts = []
    with as_user_error(f"datasets.{key}"):
        for part in section.parts:
            parts.append(_build(config, key, part))
            if len(parts[-1]) == 0:
                raise UserError(f"datasets.{key}: there are no images in it.")
    dataset = MixedDataset(parts, section.sampling_weights) if len(parts) > 1 else parts[0]
    notes += [f"{section.name}: {note}" for note in getattr(dataset, "notes", ())]
    if key != "train":
        _check_metrics(config.options, key, dataset)
    return dataset


def _check_metrics(options: Options, key: str, dataset: Any) -> None:
    has_no_gt = isinstance(dataset, SingleDataset | SingleImageDataset)
    scale = options.scale
    for name, metric in options.val.metrics.items():
        if has_no_gt and needs_ground_truth(metric.type):
            raise UserError(f"val.metrics.{name} needs ground truth, and datasets.{key} has none.")
        if isinstance(dataset, BaseDataset):
            for file, size in dataset.sizes.items():
                result = [side * scale if has_no_gt else side - side % scale for side in size]
                check_size(name, metric.for_basicsr(), result, dataset.reader.locate(file))


def _build(config: RunConfig, key: str, section: DatasetOptions) -> Any:
    """Builds our class in place of BasicSR's where we have one."""
    where = f"datasets.{key}"
    scale = config.options.scale
    channels = 1 if config.geometry and config.geometry.channels == 1 else 3
    kind = look_up(DATASET_REGISTRY, section.type, f"{where}.type")
    ours = {PairedImageDataset: PairedDataset, SingleImageDataset: SingleDataset}.get(kind)
    if ours is PairedDataset and not section.dataroot_gt:
        raise UserError(f"{where}.dataroot_gt: this key is required.")
    if ours and not section.dataroot_lq:
        raise UserError(f"{where}.dataroot_lq: this key is required.")
    if key == "train" and (section.gt_size or ours is PairedDataset):
        section.check_patch_size(scale, f"{where}.gt_size")
    if ours and section.io_backend.type != "memcached":
        return ours(section, key, scale, channels)
    # BasicSR's sets ask whether a key is present, not whether it is set.
    opt = config.for_basicsr()["datasets"][key] | section.model_dump(include=set(LOCATION_KEYS))
    opt["sampling_weights"] = None
    given = {name: value for name, value in opt.items() if value is not None}
    if section.type == DEGRADED_SET:
        with error_context(f"The {DEGRADED_SET} {section.name}"):
            return DegradedDataset(given, channels)
    dataset = build_realesrgan_set(kind, given) if section.type in REALESRGAN_SETS else kind(given)
    if not hasattr(dataset, "opt"):  # validation reads the set's name there
        dataset.opt = given
    return dataset
