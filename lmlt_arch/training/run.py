"""Prepares and ends a run, and makes the parts that BasicSR's pipeline gets in place of its own.

plugin/patches.py hands these parts to the pipeline, and says what is wrong with each of BasicSR's.
"""

import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from basicsr.data import build_dataloader
from basicsr.utils import get_root_logger, set_random_seed

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.files import clear_leftovers, write_atomically
from lmlt_arch.config.option_file import as_yaml
from lmlt_arch.models import build_model
from lmlt_arch.models.base_model import BaseModel
from lmlt_arch.training import folders, logs
from lmlt_arch.training.between_iterations import BetweenIterations, Epoch
from lmlt_arch.training.failures import Rescue, explain_failure
from lmlt_arch.training.plan import Plan
from lmlt_arch.training.pool import refill_pool
from lmlt_arch.weights.run_records import best_record


class Run:
    model: BaseModel  # once the pipeline has asked for it

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.options = plan.options
        self.opt = plan.for_basicsr()
        self.cleanup = ExitStack()
        self.tb_logger: Any = None
        self.wandb: Any = None
        self.rescue: Rescue | None = None
        self.val_loaders: list[Any] = []

    @contextmanager
    def started(self) -> Iterator[None]:
        """Takes the run's folder. If the run fails, this saves its state and explains why."""
        plan = self.plan
        with self.cleanup:
            logs.quiet_helper_threads(self.cleanup)
            if plan.rank == 0:
                if plan.is_train and self.options.logger.wandb.project:
                    self.wandb = self.cleanup.enter_context(logs.wandb_run(self.options, self.opt))
                self.cleanup.enter_context(folders.locked(plan.folder))
                self._prepare_folder()
            set_random_seed(plan.seed + plan.rank)
            try:
                yield
            except Exception as error:
                reason = plan.job.failure_behind(error) or error
                cause = explain_failure(reason, plan.is_train)
                saved = self.rescue.save(reason) if self.rescue else ""
                if cause is None:  # it is a fault in code, which needs its traceback
                    summary = f"{type(error).__name__}: {first_line(error)}\n{saved}"
                    get_root_logger().error(summary.strip())
                    raise
                message = f"{cause}\n{saved}".strip()
                logs.write_to_log_file(message)
                raise UserError(message) from None

    def _prepare_folder(self) -> None:
        plan = self.plan
        if not plan.resumes_in_place:
            folders.archive(plan.folder)
        for name in plan.subfolders:
            (plan.folder / name).mkdir(parents=True, exist_ok=True)
            clear_leftovers(plan.folder / name)
        if plan.abandons_states:
            folders.abandon_after(plan.folder, plan.start_iter)
        if plan.resumes_in_place and self.options.scored_sets and self.options.val.metrics:
            self._archive_outdated_best()
        copy = plan.folder / plan.file.name
        if plan.is_train and copy.resolve() != plan.file.resolve():
            command = " ".join(shlex.join(sys.argv).splitlines())
            text = f"# CMD: {command}\n\n{as_yaml(plan.written)}"
            write_atomically(copy, text.encode(errors="replace"))

    def _archive_outdated_best(self) -> None:
        """Its score would otherwise compete with those of another validation set or metric."""
        file = self.plan.folder / "models" / "net_g_best.pth"
        first = self.options.best_criterion
        best = best_record(file)
        is_of_first = (best.get("dataset"), best.get("metric")) == first
        if best and not (
            is_of_first and self.plan.continuity.is_comparable(best, *first, self.options)
        ):
            target = file.rename(folders.dated(file.with_name("net_g_best_archived"), ".pth"))
            self.plan.notes.append(
                "The validation has changed, so the best score starts anew. "
                f"The best weights so far are now {target.name}."
            )

    def resume_state(self) -> dict[str, Any] | None:
        if self.plan.resume is None:
            return None
        epoch = self.plan.start_iter // self.plan.iterations_per_epoch
        return self.plan.resume.state | {"epoch": epoch}

    def open_tensorboard(self) -> Any:
        plan = self.plan
        if self.wandb:
            names = f"id={self.wandb.id}; project={self.wandb.project}"
            get_root_logger().info(f"Use wandb logger with {names}.")
        if plan.rank == 0 and self.options.logger.use_tb_logger:
            folder = plan.folder.parent.parent / "tb_logger" / self.options.name
            if plan.resume is None:
                folders.archive(folder)
            purge_step = plan.start_iter + 1 if plan.resume else None
            self.tb_logger = self.cleanup.enter_context(logs.tensorboard(folder, purge_step))
        return self.tb_logger

    def dataset(self, section: dict[str, Any]) -> Any:
        key = next(key for key, each in self.opt["datasets"].items() if each is section)
        get_root_logger().info(f"Dataset [{section['type']}] - {section['name']} is built.")
        return self.plan.datasets[key]

    def loader(self, dataset: Any, section: dict[str, Any], **settings: Any) -> Any:
        if section["phase"] == "train":  # BetweenIterations builds a loader for each stage
            return settings["sampler"]
        self.val_loaders.append(build_dataloader(dataset, section, **settings))
        return self.val_loaders[-1]

    def build_model(self) -> BaseModel:
        self.model = build_model(self.plan)
        logger = get_root_logger()
        logger.info(f"Model [{type(self.model).__name__}] is created.")
        logger.info(self.plan.describe_devices())
        if self.plan.is_train:
            for line in (*self.plan.describe_recipe(), *self.plan.choices):
                logger.info(line)
            for note in self.plan.notes:  # below the network's printout
                logger.warning(note)
        return self.model

    def start_iterating(self, epoch: Epoch) -> BetweenIterations:
        """Catches up with what a training state does not hold, just before the first iteration."""
        start = self.plan.start_iter
        val = self.options.val
        # Starting weights are scored too, and a state is saved before its iteration's validation.
        if self.plan.checkpoint and val.val_freq and start % val.val_freq == 0:
            for val_loader in self.val_loaders:
                self.model.validation(val_loader, start, self.tb_logger, val.save_img)
        refill_pool(self.plan, self.model)
        self.rescue = Rescue(self.plan, self.model)
        return BetweenIterations(epoch, self.plan, self.model, self.cleanup)
