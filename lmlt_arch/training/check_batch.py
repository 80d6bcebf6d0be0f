"""The devices of a run, and the batch that they add up to."""

from collections.abc import Sized

import torch

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.memory import host_memory_bytes
from lmlt_arch.config.option_file import Options
from lmlt_arch.recipes.table import BATCH

MAX_BATCH = 65_536


def _shares(opt: Options) -> int:
    return opt["world_size"] if opt["dist"] else max(opt["num_gpu"], 1)


def statement(opt: Options) -> str:
    shares, where = _shares(opt), "the CPU"
    if opt["num_gpu"]:
        name, present = torch.cuda.get_device_name(), torch.cuda.device_count()
        where = f"{shares} GPU{'s' * (shares > 1)} ({name})"
        if not opt["dist"] and present > shares:
            where += f" of this machine's {present}"
    elif opt["dist"]:
        where += f" in {shares} processes"
    if not opt["is_train"]:
        return f"Testing on {where}."
    each = opt["datasets"]["train"]["batch_size_per_gpu"]
    parts = f" ({shares} x {each:,})" * (shares > 1)
    return f"Training on {where}, with a total batch of {each * shares:,}{parts}."


def divide_batch(opt: Options, notes: list[str]) -> None:
    """Turns `batch_size`, the total, into BasicSR's `batch_size_per_gpu`."""
    section, shares = opt["datasets"]["train"], _shares(opt)
    total, each = section["batch_size"], section["batch_size_per_gpu"]
    if each:
        if shares > 1 and each == BATCH:
            notes.append(
                f"The total batch is {each * shares:,}. For the published {BATCH}, write "
                "batch_size in place of batch_size_per_gpu."
            )
    elif not total:
        raise UserError("datasets.train: batch_size or batch_size_per_gpu is required.")
    elif total % shares:
        raise UserError(
            f"datasets.train.batch_size: {total:,} cannot be divided among {shares} devices. "
            "Change either number."
        )
    else:
        section["batch_size_per_gpu"] = total // shares


def check_batch(opt: Options, dataset: Sized, batch: int, notes: list[str]) -> None:
    """`batch` is one process's."""
    section = opt["datasets"]["train"]
    total = batch * opt["world_size"]
    needed = batch * (section["gt_size"] or 0) ** 2 * 3 * 4
    if batch > MAX_BATCH or needed > host_memory_bytes() / 4:  # a loader holds several
        raise UserError(
            f"datasets.train: a batch of {batch:,} patches is too large. The "
            f"limits are {MAX_BATCH:,}, and a quarter of this machine's memory."
        )
    if len(dataset) * section["dataset_enlarge_ratio"] < total:
        images = getattr(dataset, "images", len(dataset))
        counted = f", which count as {len(dataset)} by their area," * (images != len(dataset))
        raise UserError(
            f"datasets.train: its {images} usable images{counted} are fewer than a batch of "
            f"{total}. Lower the batch size, or raise dataset_enlarge_ratio to repeat them."
        )
    if opt["num_gpu"] > 1 and not opt["dist"]:
        notes.append("One process drives several GPUs slowly. Start one for each, with torchrun.")
