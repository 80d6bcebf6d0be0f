"""Building every data set before anything is written, with advice for those that are missing."""

from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from basicsr.data.paired_image_dataset import PairedImageDataset
from basicsr.data.single_image_dataset import SingleImageDataset
from basicsr.utils.registry import DATASET_REGISTRY

from lmlt_arch.common.errors import UserError, as_user_error, error_context
from lmlt_arch.config.option_file import Options
from lmlt_arch.config.schema import CHECKED_SETS, DEGRADED_SET, check_patch_size
from lmlt_arch.data.base_dataset import BaseDataset
from lmlt_arch.data.paired_dataset import PairedDataset
from lmlt_arch.data.single_dataset import SingleDataset
from lmlt_arch.plugin.registration import DamagedPhotoDataset, look_up
from lmlt_arch.recipes.table import PREPARE_DIV2K
from lmlt_arch.training.check_realesrgan import REALESRGAN_SETS, build_realesrgan_set

_ROOTS = ("dataroot_gt", "dataroot_lq")


def _remedy(path: Path, section: Options) -> str:
    gt = Path(section["dataroot_gt"] or "")
    if gt.name == "HR" and gt.is_dir():
        return f"Run: basicsr prepare {gt} --out {gt.parent} --scale {section['scale']}"
    if "Manga109" in path.parts:
        return (
            f"Its makers give it out on request. Then run: basicsr prepare SCANS --out {gt.parent}"
        )
    if "benchmark" in path.parts:
        return "Run: basicsr download benchmark"
    if path.parent == Path("datasets/DIV2K"):
        return f"Run: basicsr download DIV2K && {PREPARE_DIV2K}{' --force' * gt.exists()}"
    flag = " --lmdb" * (path.suffix == ".lmdb")
    return f"To make it from photos, run: basicsr prepare PHOTOS --out {gt.parent}{flag}"


def missing_data(opt: Options, notes: list[str]) -> list[str]:
    """One line per set that is needed and absent. A test drops absent sets while any is left."""
    absent = {}
    for key, section in opt["datasets"].items():
        for root in (Path(section[name]) for name in _ROOTS if section[name]):
            present = root.is_dir() if section["type"] in CHECKED_SETS else root.exists()
            if not present and key not in absent:
                absent[key] = f"there is no folder {root}. {_remedy(root, section)}"
    if opt["is_train"]:
        return [f"datasets.{key}: {text}" for key, text in absent.items()]
    if len(absent) == len(opt["datasets"]):
        return [f"No test set is present: {next(iter(absent.values()))}"]
    for key, text in absent.items():
        notes.append(f"Skipping {opt['datasets'].pop(key)['name']}: {text}")
    return []


def build_datasets(opt: Options, channels: int, notes: list[str]) -> dict[str, Any]:
    datasets = {}
    for key, section in opt["datasets"].items():
        where = f"datasets.{key}"
        kind = look_up(DATASET_REGISTRY, section["type"], f"{where}.type")
        required = ["dataroot_lq"] * (kind is SingleImageDataset)
        required += _ROOTS * (kind is PairedImageDataset)
        for name in required:
            if not section[name]:
                raise UserError(f"{where}.{name}: this key is required.")
        if key == "train" and (section["gt_size"] or kind is PairedImageDataset):
            check_patch_size(section["gt_size"], opt["scale"], f"{where}.gt_size")
        with as_user_error(where):
            datasets[key] = dataset = _build(kind, section, channels)
            empty = len(dataset) == 0
        notes += [f"{section['name']}: {note}" for note in getattr(dataset, "notes", ())]
        if empty:
            raise UserError(f"{where}: there are no images in {section['dataroot_lq'] or 'it'}.")
        if key != "train":
            _check_scoring(dataset, opt["val"]["metrics"] or {}, where)
    return datasets


def _build(kind: Any, section: Options, channels: int) -> Any:
    channels = 3 if section["color"] else channels  # the luma is taken from RGB
    if kind is PairedImageDataset and section["io_backend"]["type"] != "memcached":
        return PairedDataset(section, channels)
    if kind is DamagedPhotoDataset:
        with error_context(f"The {DEGRADED_SET} {section['name']}"):
            return kind(section, channels)
    if kind is SingleImageDataset and section["io_backend"]["type"] != "memcached":
        return SingleDataset(section, channels)
    if section["type"] in REALESRGAN_SETS:
        return build_realesrgan_set(partial(_build_unchecked, kind), section)
    return _build_unchecked(kind, section)


def _build_unchecked(kind: Any, section: Options) -> Any:
    # BasicSR's sets ask whether a key is present, not whether it is set.
    dataset = kind({key: deepcopy(value) for key, value in section.items() if value is not None})
    if not hasattr(dataset, "opt"):  # validation reads the set's name there
        dataset.opt = section
    return dataset


def _check_scoring(dataset: Any, metrics: Options, where: str) -> None:
    for name, metric in metrics.items():
        window = {"calculate_psnr": 1, "calculate_ssim": 11}.get(metric["type"])
        if window and isinstance(dataset, SingleImageDataset):
            raise UserError(f"val.metrics.{name} needs truth images, and {where} has none.")
        if window and isinstance(dataset, BaseDataset):
            needed = 2 * metric["crop_border"] + window
            if dataset.shortest_side < needed:
                raise UserError(
                    f"val.metrics.{name} needs sides of {needed} pixels; {where} has less."
                )
