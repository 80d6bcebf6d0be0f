"""Turns a command line into a checked plan. Every refusal comes before any file is written."""

import math
import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from basicsr.utils.registry import ARCH_REGISTRY, DATASET_REGISTRY, LOSS_REGISTRY, MODEL_REGISTRY
from torch import nn

from lmlt_arch.common.errors import UserError, error_context, suggestion
from lmlt_arch.common.registry import SPANDREL_TYPE
from lmlt_arch.config.components import NotRegistered, check_metric, look_up
from lmlt_arch.config.faults import Faults, reported_together
from lmlt_arch.config.option_file import Values, forced_keys, read_option_file
from lmlt_arch.config.recovery import plain_model_advice, without_invalid_keys
from lmlt_arch.config.run_config import RunConfig
from lmlt_arch.config.schema import FROM_WEIGHTS, Component, Options, WandbOptions
from lmlt_arch.config.settings import CONTENT, FIRST_WEIGHTS
from lmlt_arch.config.stages import stages_of
from lmlt_arch.data.mixed_dataset import MixedDataset
from lmlt_arch.engine.devices import why_no_gpu
from lmlt_arch.training import Request, check_data, check_training
from lmlt_arch.training.continuity import Continuity, current_settings
from lmlt_arch.training.folders import check_folder
from lmlt_arch.training.job import Job, highest, joined
from lmlt_arch.training.logs import closing_the_log_file
from lmlt_arch.training.resume import Resume, find_resume
from lmlt_arch.training.test_sets import use_test_sets
from lmlt_arch.weights.building import WITHOUT_NETWORK_G, build_network, check_weights
from lmlt_arch.weights.checkpoints import STARTED_FROM, Checkpoint, read_checkpoint
from lmlt_arch.weights.finding import pretrained_file, trained_checkpoint
from lmlt_arch.weights.input_range import InputRange
from lmlt_arch.weights.loading import network_g_of
from lmlt_arch.weights.names import WEIGHTS_FOLDER
from lmlt_arch.weights.run_records import numbered_states

DEBUG_FREQUENCY = 8


@dataclass(kw_only=True)
class Plan(RunConfig):
    file: Path
    written: Values  # the file with --force_yml applied, before any validation
    job: Job
    notes: list[str]  # warnings for the log
    choices: list[str] = field(default_factory=list)  # what the dry run has measured and picked
    datasets: dict[str, Any] = field(default_factory=dict)
    training_sets: dict[int | None, Any] = field(default_factory=dict)  # by a stage's gt_size
    resume: Resume | None = None
    checkpoint: Checkpoint | None = None  # that is tested, or that training starts from
    continuity: Continuity = field(default_factory=Continuity)

    @property
    def start_iter(self) -> int:
        """The number of iterations that were done before this process started."""
        return self.resume.iteration if self.resume else 0

    def stages(self) -> list[tuple[range, "Plan"]]:
        """Returns the iterations of each stage that the run reaches, with the stage's own plan."""
        found = []
        for span, options in stages_of(self.options):
            dataset = self.training_sets.get(options.datasets["train"].gt_size)
            found.append((span, replace(self, options=options, datasets={"train": dataset})))
        return [(span, stage) for span, stage in found if span]

    def describe_recipe(self) -> list[str]:
        """Returns lines for the log on the run's schedule, its stages and its mix of sets."""
        lines = []
        dataset = self.datasets["train"]
        if "scheduler" not in self.options.train.model_fields_set:
            lines.append("There is no train.scheduler, so the learning rate does not decay.")
        if isinstance(dataset, MixedDataset):
            shares = zip(self.options.datasets["train"].dataroot_gt, dataset.shares(), strict=True)
            listed = ", ".join(f"{share:.1%} from {root}" for root, share in shares)
            lines.append(f"The patches come {listed}.")
        if self.options.train.stages:
            for span, stage in self.stages():
                lines.append(
                    f"Iterations {span.start + 1:,} to {span.stop:,} have a total batch of "
                    f"{stage.batch * self.world_size:,} and gt_size "
                    f"{stage.options.datasets['train'].gt_size}."
                )
        return lines

    @property
    def iterations_per_epoch(self) -> int:
        """An epoch as BasicSR counts it. It changes nothing but the log lines."""
        samples = len(self.datasets["train"]) * self.options.datasets["train"].dataset_enlarge_ratio
        return math.ceil(samples / (self.batch_per_device * self.world_size))

    @property
    def resumes_in_place(self) -> bool:
        """Whether the run continues from files in its own folder."""
        files = (self.resume.path, *self.resume.weights.values()) if self.resume else ()
        return any(self.folder.resolve() in path.resolve().parents for path in files)

    @property
    def abandons_states(self) -> bool:
        """Whether the user named a state of this run that has later ones."""
        is_named = bool(self.resume and self.resume.named and self.resumes_in_place)
        return is_named and max(numbered_states(self.folder), default=0) > self.start_iter


@contextmanager
def planned(request: Request) -> Iterator[Plan]:
    """Yields the plan, inside the launcher's process group if there is one."""
    written = read_option_file(request.file, request.forced)
    with ExitStack() as stack:
        with error_context(request.file), reported_together() as faults:
            written, options = without_invalid_keys(written, faults)
            stack.enter_context(closing_the_log_file())
            job = stack.enter_context(joined(request, options))
            plan = _make_plan(request, written, options, job, faults)
        stored = plan.resume.own["seed"] if plan.resume else None
        seeds = (options.manual_seed, stored, random.randint(1, 10_000))
        # This also keeps the first process from changing the folders until all have read them.
        plan.seed = highest(next(seed for seed in seeds if seed is not None))
        yield plan


def _make_plan(
    request: Request, written: Values, options: Options, job: Job, faults: Faults
) -> Plan:
    """Goes on after a fault wherever the later checks do not depend on it."""
    is_train = bool(options.train_or_none) if request.is_train is None else request.is_train
    notes: list[str] = []
    forced = forced_keys(request.forced)
    if request.debug:
        _apply_debug(options, is_train)
    with faults.noted():
        _check_model_type(options, written, is_train)
    network = None
    geometry = None
    with faults.noted():
        built = _network(options, is_train, forced)
        geometry = check_data.check_geometry(built, options)
        network = built
    plan = Plan(
        file=request.file,
        written=written,
        options=options,
        job=job,
        is_train=is_train,
        num_gpu=_count_gpus(options, notes),
        geometry=geometry,
        notes=notes,
    )
    if not is_train and "train" in options.datasets:
        plan.checkpoint = trained_checkpoint(options, True, forced, notes)
        use_test_sets(options, bool(plan.geometry and plan.geometry.channels == 3), notes)
    _check_sections(plan, faults)
    if request.runs and plan.rank == 0:
        with faults.noted():
            check_folder(plan.folder)
    if is_train:
        with faults.noted():
            check_training.check_options(plan, notes)
        with faults.noted():
            _for_each_stage(plan, lambda stage: check_training.check_stage(stage, notes))
        plan.resume = find_resume(plan, written, request.auto_resume, notes)
    if plan.abandons_states:
        notes.append(
            f"{plan.folder} has states after iteration {plan.start_iter:,}. They move to its "
            "folder abandoned_DATE, with their weights."
        )
    missing = check_data.missing_sets(plan, notes)
    faults.add(*missing)
    for key, section in options.datasets.items():
        with faults.noted():
            look_up(DATASET_REGISTRY, section.type, f"datasets.{key}.type")
    with faults.noted():
        _find_weights(plan, network)
    if missing or is_train:  # reading a training set can take minutes
        faults.raise_any()
    input_range = _build_datasets(plan)
    faults.raise_any()
    assert network is not None
    if is_train:
        plan.training_sets[options.datasets["train"].gt_size] = plan.datasets["train"]
        _for_each_stage(plan, partial(_check_training_set, plan))
        _record_experiment(plan, network, input_range)
    if request.runs and not plan.resumes_in_place:
        teachers = options.train.teachers if is_train else []
        for file in (*(path for path, _ in plan.weights.values()), *map(Path, teachers)):
            if file.resolve().is_relative_to(plan.folder.resolve()):
                moved = f"A new run moves {plan.folder} aside, and {file} with it"
                raise UserError(f"{moved}. Change `name`.")
    notes[:] = dict.fromkeys(notes)  # stages repeat them
    return plan


def _check_model_type(options: Options, written: Values, is_train: bool) -> None:
    try:
        look_up(MODEL_REGISTRY, options.model_type, "model_type")
    except NotRegistered as error:
        raise error if is_train else UserError(f"{error}\n{plain_model_advice(written)}") from None


def _network(options: Options, is_train: bool, forced: set[str]) -> nn.Module:
    if options.network_g.type in (FROM_WEIGHTS, SPANDREL_TYPE):
        _take_network_from_weights(options, is_train, forced)
    try:
        return build_network(options.network_g)
    except NotRegistered as error:
        raise error if is_train else UserError(f"{error}\n{WITHOUT_NETWORK_G}") from None


def _take_network_from_weights(options: Options, is_train: bool, forced: set[str]) -> None:
    if is_train or not options.path.pretrain_network_g:
        raise UserError("network_g: this key is required, except in a test of given weights.")
    is_training_file = "train" in options.datasets
    found = trained_checkpoint(options, is_training_file, forced, [])
    options.network_g = Component(**network_g_of(found))
    if is_training_file:
        for section in options.datasets.values():
            section.mean = section.std = None  # they were for the file's own network


def _for_each_stage(plan: Plan, check: Callable[[Plan], None]) -> None:
    for index, (_, stage) in enumerate(plan.stages()):
        with error_context(f"With train.stages.{index - 1}") if index else nullcontext():
            check(stage)


def _check_training_set(plan: Plan, stage: Plan) -> None:
    """Builds the set again for another patch size, which decides what images are left out."""
    side = stage.options.datasets["train"].gt_size
    if side not in plan.training_sets:
        level = getattr(plan.datasets["train"], "white_level", None)
        stage.options.datasets["train"].white_level = level
        plan.training_sets[side] = check_data.build_dataset(stage, "train", plan.notes)
    check_training.check_batch(stage, plan.training_sets[side], plan.notes)


def _apply_debug(options: Options, is_train: bool) -> None:
    """Only the flag does this. In upstream BasicSR, the word debug in a name does too."""
    if not options.name.startswith("debug"):
        options.name = f"debug_{options.name}"
    if is_train:
        options.val.val_freq = options.logger.save_checkpoint_freq = DEBUG_FREQUENCY
        options.logger.print_freq = 1
        options.logger.use_tb_logger = False
        options.logger.wandb = WandbOptions()
        options.train.compile = options.train.compile is True


def _count_gpus(options: Options, notes: list[str]) -> int:
    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    wanted = present if options.num_gpu == "auto" else options.num_gpu
    reason = why_no_gpu() if not present and options.num_gpu != 0 else None
    if reason:
        notes.append(f"This machine has a GPU, but the run will use the CPU: {reason}.")
    elif wanted > present:
        using = f"using {present}" if present else "running on the CPU"
        notes.append(f"num_gpu is {wanted}, but this machine has {present}: {using}.")
    return min(wanted, present)


def _check_sections(plan: Plan, faults: Faults) -> None:
    options = plan.options
    phases = ("train" if plan.is_train else "test", "val")
    if plan.is_train and not ("train" in options.datasets or options.train_or_none):
        raise UserError("This file has no training set. For a test file, run `basicsr test`.")
    if plan.is_train and options.name == WEIGHTS_FOLDER.name:
        raise UserError(f"name: {options.name} is the folder of downloaded weights.")
    for key, section in options.datasets.items():
        phase = key.partition("_")[0]
        if phase not in phases or key.startswith("train_"):
            raise UserError(f"datasets: unknown key {key}. {suggestion(phase, phases)}")
        section.pin_memory &= plan.num_gpu > 0
        section.num_worker_per_gpu = min(section.num_worker_per_gpu, os.cpu_count() or 1)
    if not options.datasets or (plan.is_train and "train" not in options.datasets):
        raise UserError(f"datasets.{phases[0]}: this section is required.")
    names = [section.name for section in options.scored_sets.values()]
    twice = [name for name in names if names.count(name) > 1]
    if twice:
        faults.add(f"datasets: two are named {twice[0]}, so their scores would be mixed up.")
    usable = {}  # the data sets are checked against these
    for name, metric in options.val.metrics.items():
        with faults.noted():
            check_metric(metric, f"val.metrics.{name}")
            usable[name] = metric
    options.val.metrics = usable

    # A discriminator or a GAN loss may be in custom/, which only `look_up` imports.
    others = [(ARCH_REGISTRY, k, v) for k, v in options.extra.items() if k.startswith("network_")]
    if plan.is_train:
        for key, value in options.train.extra.items():
            if key.endswith("_opt"):
                others.append((LOSS_REGISTRY, f"train.{key}", value))
    for registry, where, value in others:
        if isinstance(value, dict) and isinstance(value.get("type"), str):
            with faults.noted(), suppress(NotRegistered):  # the model may mean something else by it
                look_up(registry, value["type"], f"{where}.type")


def _find_weights(plan: Plan, network: nn.Module | None) -> None:
    """Settles which weights each network loads. None is a network that could not be built."""
    paths = plan.options.path
    if plan.resume:
        plan.resume_state = plan.resume.path
        plan.weights = {label: (file, "params") for label, file in plan.resume.weights.items()}
    if "g" in plan.weights:
        plan.checkpoint = read_checkpoint(*plan.weights["g"])
    elif paths.pretrain_network_g and not plan.checkpoint:
        plan.checkpoint = read_checkpoint(pretrained_file(paths, plan.notes), paths.param_key_g)
    elif not (plan.is_train or plan.checkpoint):
        raise UserError("path.pretrain_network_g: a test needs weights.")
    if plan.checkpoint and network is not None:
        is_new_run = plan.is_train and not plan.resume
        check_weights(network, plan.checkpoint, plan.options, plan.notes, is_new_run)
        plan.weights["g"] = plan.checkpoint.path, plan.checkpoint.key


def _build_datasets(plan: Plan) -> InputRange:
    """Builds all sets so that they scale their images alike, and returns how they do."""
    if plan.is_train:
        section = plan.options.datasets["train"]
        resumed_level = plan.resume.own["white_level"] if plan.resume else None
        trained = InputRange(
            mean=section.mean or None,
            std=section.std or None,
            white_level=section.white_level or resumed_level,
        )
    else:
        trained = InputRange.read(plan.checkpoint.training if plan.checkpoint else {})
    if plan.geometry:
        trained.check_channels(plan.geometry.channels)
    check_data.share_input_range(plan, trained)
    with reported_together() as faults:
        for key in plan.options.datasets:
            with faults.noted():
                plan.datasets[key] = check_data.build_dataset(plan, key, plan.notes)
    if plan.is_train:
        trained = replace(trained, white_level=getattr(plan.datasets["train"], "white_level", None))
    check_data.check_white_levels(plan.options, plan.datasets, trained.white_level)
    return trained


def _record_experiment(plan: Plan, network: nn.Module, input_range: InputRange) -> None:
    """Settles what the run's checkpoints and states will say about it."""
    options = plan.options
    resume = plan.resume
    total_batch = plan.batch * plan.world_size
    settings = current_settings(plan.written, options, plan.datasets, total_batch, network)
    continuity = Continuity(settings)
    plan.continuity = continuity
    if resume:
        continuity.continue_from(resume, options, plan.notes)
    plan.state_record = {
        "settings": continuity.settings,
        "history": continuity.history,
        "experiment": continuity.experiment,
        "origin": options.path.resume_state or (resume and resume.own["origin"]),
        "white_level": input_range.white_level,
    }
    plan.checkpoint_record = input_range.as_record() | {
        "experiment": continuity.experiment,
        "total_iter": max(options.train.total_iter, options.train.scheduled_iterations),
    }
    start, digest = (continuity.settings.get(FIRST_WEIGHTS + end) for end in ("", CONTENT))
    if start and digest:
        plan.checkpoint_record[STARTED_FROM] = {"weights": start, "digest": digest}
