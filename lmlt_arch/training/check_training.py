"""Checks the `train` section and the batch size."""

import importlib.util
from collections.abc import Sized

from lmlt_arch.common.errors import UserError, error_context
from lmlt_arch.common.memory import host_memory_bytes
from lmlt_arch.config.components import check_loss
from lmlt_arch.config.faults import Faults, reported_together
from lmlt_arch.config.optimization import check_optimizer, check_scheduler
from lmlt_arch.config.run_config import RunConfig
from lmlt_arch.config.schema import DEGRADED_SET, KNOWN_MODELS, LOSS_KEYS
from lmlt_arch.models import keeps_a_pool, model_class
from lmlt_arch.models.base_model import BaseModel
from lmlt_arch.models.criteria import load_teacher, logged_names
from lmlt_arch.recipes.table import BATCH

MAX_BATCH = 65_536


def check_options(config: RunConfig, notes: list[str]) -> None:
    options = config.options
    model = model_class(config.options.model_type)
    # A model with a method of its own may know further types. The dry run tries those.
    has_own_setup = not getattr(model, "setup_optimizers", model).__module__.startswith("basicsr.")
    late = [s for s in options.train.stages or () if s.after_iter >= options.train.total_iter]
    if late:
        notes.append(f"train.stages: the run ends before iteration {late[0].after_iter + 1:,}.")
    with reported_together() as faults:
        if model.get_optimizer is BaseModel.get_optimizer and not has_own_setup:
            with faults.noted():
                check_optimizer(options.train.optim_g)
        if model.setup_schedulers is BaseModel.setup_schedulers:
            with faults.noted():
                check_scheduler(options, notes)
        if options.train.stages and keeps_a_pool(model):
            faults.add(f"train.stages: {options.model_type} keeps a pool of patches of one size.")
        if options.scored_sets and not options.val.val_freq:
            faults.add("val.val_freq: this key is required, as there is a validation set.")
        if options.logger.wandb.project and not options.logger.use_tb_logger:
            faults.add("logger.wandb: it mirrors TensorBoard, so set logger.use_tb_logger.")
        if options.logger.wandb.project and importlib.util.find_spec("wandb") is None:
            faults.add("logger.wandb: the package is missing. Run: pip install wandb")


def check_stage(config: RunConfig, notes: list[str]) -> None:
    """Checks the options that `train.stages` can change."""
    with reported_together() as faults:
        with faults.noted():
            _check_losses(config, faults)
        _check_batch_size(config, notes)


def _check_batch_size(config: RunConfig, notes: list[str]) -> None:
    section = config.options.datasets["train"]
    devices = config.devices
    if section.batch_size_per_gpu == BATCH and devices > 1:
        notes.append(
            f"The total batch is {BATCH * devices:,}. For the published {BATCH}, write "
            "batch_size in place of batch_size_per_gpu."
        )
    if not section.batch_size_per_gpu:
        if not section.batch_size:
            raise UserError("datasets.train: batch_size or batch_size_per_gpu is required.")
        if section.batch_size % devices:
            raise UserError(
                f"datasets.train.batch_size: {section.batch_size:,} cannot be divided among "
                f"{devices} devices. Change either number."
            )


def _check_losses(config: RunConfig, faults: Faults) -> None:
    options = config.options
    train = config.options.train
    student = config.geometry
    losses = {key: getattr(train, key) for key in LOSS_KEYS if getattr(train, key)}
    losses |= {f"losses.{index}": entry for index, entry in enumerate(train.losses or ())}
    logged_names(train)
    for key, section in losses.items():
        with faults.noted():
            check_loss(section, f"train.{key}")
    taught = losses | {"replay": train.replay}
    for key, section in taught.items():
        if key not in LOSS_KEYS and section and section.teacher:
            with faults.noted(), error_context(f"train.{key}.teacher"):
                teacher = load_teacher(section.teacher)
                if student and (teacher.channels, teacher.scale) != student[:2]:
                    raise UserError(
                        f"It upscales {teacher.channels} channels by {teacher.scale}, "
                        f"and network_g {student.channels} by {student.scale}."
                    )
    sets = len(options.datasets["train"].parts)
    if train.replay and (sets == 1 or train.replay.set >= sets):
        faults.add(
            f"train.replay.set: it must be one of several training sets, counted from 0. "
            f"datasets.train.dataroot_gt names {sets}."
        )
    if train.teacher_input and not train.teachers:
        raise UserError("train.teacher_input: no entry of train.losses has a teacher.")
    if train.teacher_input and options.datasets["train"].type != DEGRADED_SET:
        raise UserError(f"train.teacher_input: only a {DEGRADED_SET} knows the clean input.")
    if options.model_type in KNOWN_MODELS and not losses:
        raise UserError(f"train: there is no loss. Set one of {', '.join(LOSS_KEYS)}, losses.")


def check_batch(config: RunConfig, dataset: Sized, notes: list[str]) -> None:
    section = config.options.datasets["train"]
    batch = config.batch
    needed = batch * (section.gt_size or 0) ** 2 * 3 * 4
    if batch > MAX_BATCH or needed > host_memory_bytes() / 4:  # a loader holds several batches
        raise UserError(
            f"datasets.train: a batch of {batch:,} patches is too large. The "
            f"limits are {MAX_BATCH:,}, and a quarter of this machine's memory."
        )
    total = batch * config.world_size
    if len(dataset) * section.dataset_enlarge_ratio < total:
        images = getattr(dataset, "images", len(dataset))
        usable = f"{images} usable images"
        if images != len(dataset):
            usable += f", which count as {len(dataset)} by their area,"
        raise UserError(
            f"datasets.train: its {usable} are fewer than a batch of {total}. Lower the batch "
            "size, or raise dataset_enlarge_ratio to repeat them."
        )
    if config.num_gpu > 1 and not config.is_distributed:
        notes.append("One process drives several GPUs slowly. Start one for each, with torchrun.")
