"""Everything that can be known and refused before a run touches the disk."""

import importlib.util
import math
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from basicsr.utils.registry import MODEL_REGISTRY
from torch import nn

from lmlt_arch.common.errors import UserError, error_context
from lmlt_arch.common.locks import refuse_if_held
from lmlt_arch.config import components
from lmlt_arch.config.completion import complete
from lmlt_arch.config.option_file import Options, forced_keys, read_option_file
from lmlt_arch.config.schema import validated
from lmlt_arch.engine.geometry import Geometry
from lmlt_arch.plugin.registration import look_up
from lmlt_arch.training import experiment, launch
from lmlt_arch.training.check_batch import check_batch, divide_batch, statement
from lmlt_arch.training.check_data import build_datasets, missing_data
from lmlt_arch.training.check_input_range import (
    check_white_levels,
    known_input_range,
    share_input_range,
)
from lmlt_arch.training.check_losses import check_losses
from lmlt_arch.training.check_network import check_geometry, check_weights, find_weights
from lmlt_arch.training.continuity import Continuity, continue_from
from lmlt_arch.training.job import Alone
from lmlt_arch.training.own_run import as_test, drop_fallback, is_for_training
from lmlt_arch.training.request import Request
from lmlt_arch.training.resume import Resume, find_resume, numbered_states
from lmlt_arch.weights.checkpoints import Checkpoint
from lmlt_arch.weights.input_range import InputRange
from lmlt_arch.weights.run_records import planned_iterations


@dataclass
class Plan:
    file: Path
    written: Options  # the file and --force_yml, as given
    opt: Options
    notes: list[str] = field(default_factory=list)  # warnings for the log
    datasets: dict[str, Any] = field(default_factory=dict)
    resume: Resume | None = None
    geometry: Geometry | None = None  # None where the network takes more than an image
    job: Alone = field(default_factory=Alone)
    compile_is_auto: bool = False  # `train.compile` is then false, until the dry run settles it
    checkpoint: Checkpoint | None = None  # that is tested, or that the run starts from
    continuity: Continuity | None = None  # of a training run

    @property
    def home(self) -> Path:
        return Path(self.opt["path"]["log"])

    @property
    def channels(self) -> int:
        return 1 if self.geometry and self.geometry.channels == 1 else 3

    @property
    def steps_taken(self) -> int:
        return self.resume.state["iter"] if self.resume else 0

    @property
    def continues_at_home(self) -> bool:
        files = (self.resume.path, *self.resume.weights.values()) if self.resume else ()
        return any(self.home.resolve() in path.resolve().parents for path in files)

    @property
    def abandons(self) -> list[int]:
        """The steps of this folder's states that lie beyond the one which the user named."""
        if not (self.resume and self.resume.named and self.continues_at_home):
            return []
        states = numbered_states(Path(self.opt["path"]["training_states"]))
        return [step for step in states if step > self.steps_taken]

    @property
    def statement(self) -> str:
        return statement(self.opt)

    @property
    def batch(self) -> int:
        """Per process. Without a launcher, BasicSR spreads one process over `num_gpu` cards."""
        gpus = 1 if self.opt["dist"] else max(self.opt["num_gpu"], 1)
        return self.opt["datasets"]["train"]["batch_size_per_gpu"] * gpus

    @property
    def steps_per_epoch(self) -> int:
        """As BasicSR counts them."""
        section = self.opt["datasets"]["train"]
        samples = len(self.datasets["train"]) * section["dataset_enlarge_ratio"]
        return math.ceil(samples / (section["batch_size_per_gpu"] * self.opt["world_size"]))


@contextmanager
def planned(request: Request, root: Path) -> Iterator[Plan]:
    """A checked plan, inside the job's process group if there is one."""
    written = read_option_file(request.file, request.forced)
    with error_context(request.file):
        plan = Plan(request.file, written, validated(written))
    with launch.joined(request, plan.opt) as plan.job:
        training = plan.opt["train"] is not None if request.training is None else request.training
        plan.opt["auto_resume"] = request.auto_resume
        drop_fallback(plan.opt, forced_keys(request.forced))
        with error_context(request.file):
            if request.debug and not plan.opt["name"].startswith("debug"):
                plan.opt["name"] = f"debug_{plan.opt['name']}"
            look_up(MODEL_REGISTRY, plan.opt["model_type"], "model_type")
            network = components.build_network(plan.opt["network_g"])
            plan.geometry = check_geometry(network, plan.opt)
            plan.opt["input_multiple"] = plan.geometry.multiple if plan.geometry else 1
            if not training and is_for_training(plan.opt):
                takes_rgb = bool(plan.geometry and plan.geometry.channels == 3)
                as_test(plan.opt, forced_keys(request.forced), takes_rgb, plan.notes)
            complete(plan.opt, root, training, request.debug, plan.notes)
            if training and plan.opt["train"]["compile"] == "auto":
                plan.opt["train"]["compile"], plan.compile_is_auto = False, not request.debug
            if request.runs and plan.opt["rank"] == 0:
                _check_home(plan.home)
            _check(plan, network, request.runs)
        del network
        # This also holds the first process back from the folders until all have read them.
        plan.opt["manual_seed"] = plan.job.highest(_seed(plan))
        yield plan


def _check_home(home: Path) -> None:
    refuse_if_held(home)
    nearest = next(folder for folder in (home, *home.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"The run cannot write to {home}: {nearest} is read-only, or no folder.")


def _seed(plan: Plan) -> int:
    stored = plan.resume.own.get("seed") if plan.resume else None
    choices = (plan.opt["manual_seed"], stored, random.randint(1, 10_000))
    return next(seed for seed in choices if seed is not None)


def _check(plan: Plan, network: nn.Module, runs: bool) -> None:
    opt, notes = plan.opt, plan.notes
    components.look_up_the_rest(opt)
    for name, metric in ((opt["val"] or {}).get("metrics") or {}).items():
        components.check_metric(metric, f"val.metrics.{name}")
    if opt["is_train"]:
        _check_training(opt, notes)
        check_losses(opt, plan.geometry)
        divide_batch(opt, notes)
        _check_resume(plan)

    if missing := missing_data(opt, notes) + find_weights(opt, notes):
        raise UserError("\n".join(missing))
    if opt["path"]["pretrain_network_g"]:
        plan.checkpoint = check_weights(network, opt, notes)
    trained = known_input_range(opt, plan.checkpoint, plan.resume)
    if plan.geometry:
        trained.check_channels(plan.geometry.channels)
    share_input_range(opt, trained)
    plan.datasets = build_datasets(opt, plan.channels, notes)
    if opt["is_train"]:
        trained = replace(trained, white_level=getattr(plan.datasets["train"], "white_level", None))
        check_batch(opt, plan.datasets["train"], plan.batch, notes)
        _record_experiment(plan, network, trained)
    check_white_levels(opt, plan.datasets, trained.white_level)
    if runs and not plan.continues_at_home:
        _check_nothing_needed_is_archived(plan)


def _record_experiment(plan: Plan, network: nn.Module, input_range: InputRange) -> None:
    """Settles what the run's states and checkpoints will say about it."""
    opt, settings = plan.opt, experiment.written_settings(plan.written)
    settings |= experiment.fingerprints(plan.datasets) | {
        experiment.BATCH: plan.batch * opt["world_size"],
        experiment.DRAWS: len(plan.datasets["train"]),
        experiment.CODE: experiment.code_digest(settings, network),
    }
    plan.continuity = continuity = (
        continue_from(plan.resume, settings, opt, plan.notes)
        if plan.resume
        else Continuity(settings)
    )
    if plan.resume and "best" in plan.resume.own:
        plan.resume.own["best"] = continuity.comparable_scores(plan.resume.own["best"], opt)
    opt["training_record"] = input_range.as_record() | {
        "experiment": continuity.experiment,
        "total_iter": planned_iterations(opt["train"]),
    }


def _check_training(opt: Options, notes: list[str]) -> None:
    train = opt["train"]
    components.check_optimisation(train, notes)

    total, scheduled = train["total_iter"], sum(train["scheduler"].get("periods", ()))
    if scheduled and total > scheduled:
        raise UserError(
            f"train.total_iter is {total:,}, but train.scheduler.periods end at {scheduled:,}."
        )
    if total < scheduled:
        notes.append(
            f"train.total_iter is {total:,}, but train.scheduler.periods go on to {scheduled:,}: "
            "the run ends before its learning rate has fallen."
        )
    if (opt["logger"]["wandb"] or {}).get("project"):
        if not opt["logger"]["use_tb_logger"]:
            raise UserError("logger.wandb: it mirrors TensorBoard, so set logger.use_tb_logger.")
        if importlib.util.find_spec("wandb") is None:
            raise UserError("logger.wandb: the package is missing. Run: pip install wandb")


def _check_resume(plan: Plan) -> None:
    opt, train = plan.opt, plan.opt["train"]
    opt["resume_origin"] = opt["path"]["resume_state"]
    resume = plan.resume = find_resume(opt, plan.notes)
    if resume is None:
        return
    if plan.steps_taken > train["total_iter"]:
        raise UserError(
            f"{resume.path} is past train.total_iter, which is {train['total_iter']:,}."
        )
    if (used := resume.own.get("optimizer", "Adam")) != train["optim_g"]["type"]:
        raise UserError(f"train.optim_g.type: {resume.path} was trained with {used}.")
    if later := plan.abandons:
        plan.notes.append(
            f"{plan.home} has states up to step {later[-1]:,}. Those after step "
            f"{plan.steps_taken:,} move to its folder abandoned_DATE, with their weights."
        )
    opt["resume_origin"] = opt["resume_origin"] or resume.own.get("origin")
    opt["path"]["resume_state"] = str(resume.path)
    for label, path in resume.weights.items():
        opt["path"] |= {f"pretrain_network_{label}": str(path), f"param_key_{label}": "params"}


def _check_nothing_needed_is_archived(plan: Plan) -> None:
    teachers = [entry["teacher"] for entry in (plan.opt["train"] or {}).get("losses") or ()]
    for file in filter(None, (plan.opt["path"]["pretrain_network_g"], *teachers)):
        if Path(file).resolve().is_relative_to(plan.home.resolve()):
            raise UserError(
                f"A new run moves {plan.home} aside, and {file} with it. Change `name`."
            )
