"""Every replacement of a BasicSR function, each with the upstream fault that it answers.

BasicSR's `train_pipeline` and `test_pipeline` do the work. A `Run` lends them these parts, under
the names that they look up in their own modules, for the length of one call.
"""

import importlib
import shlex
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from basicsr.data import build_dataloader
from basicsr.utils import MessageLogger, get_root_logger, set_random_seed

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.files import write_atomically
from lmlt_arch.config.option_file import Options, as_yaml
from lmlt_arch.models.assembly import assemble
from lmlt_arch.models.base_model import SafeModel
from lmlt_arch.training import logs
from lmlt_arch.training.between_iterations import Feed
from lmlt_arch.training.dry_run import try_out
from lmlt_arch.training.failures import Rescue, explained
from lmlt_arch.training.folders import archive, take_home
from lmlt_arch.training.loader import sampler_for, training_loader
from lmlt_arch.training.plan import Plan
from lmlt_arch.training.pool import refill_pool
from lmlt_arch.training.sampler import IterationSampler

_SHARED = ("parse_options", "make_exp_dirs", "get_root_logger", "build_dataset", "build_model")
_TRAINING = (
    *("load_resume_state", "mkdir_and_rename", "copy_opt_file", "init_tb_loggers"),
    *("EnlargedSampler", "build_dataloader", "MessageLogger", "CPUPrefetcher"),
)


class Run:
    model: SafeModel  # once the pipeline has built it

    def __init__(self, plan: Plan, root: Path) -> None:
        self.plan, self.opt, self.root = plan, plan.opt, root
        self.cleanup = ExitStack()
        self.tb_logger: Any = None
        self.wandb: Any = None
        self.rescue: Rescue | None = None
        self.val_loaders: list[Any] = []

    def execute(self) -> None:
        training = self.opt["is_train"]
        kind, names = ("train", (*_SHARED, *_TRAINING)) if training else ("test", _SHARED)
        module = importlib.import_module(f"basicsr.{kind}")
        try_out(self.plan)
        logs.forget_logger()
        with self.cleanup, patch.multiple(module, **{name: getattr(self, name) for name in names}):
            self.cleanup.enter_context(logs.quiet_helper_threads())
            if self.opt["rank"] == 0:
                if training and (self.opt["logger"]["wandb"] or {}).get("project"):
                    self.wandb = self.cleanup.enter_context(logs.wandb_run(self.opt))
                take_home(self.plan, self.cleanup)
            try:
                getattr(module, f"{kind}_pipeline")(str(self.root))
            except Exception as error:
                self._fail(error)
                raise

    def _fail(self, error: Exception) -> None:
        """Saves what it can. It raises the error in the user's terms, where it has some."""
        theirs = None if isinstance(error, UserError) else self.plan.job.failure()
        cause = explained(theirs or error, self.opt["is_train"])
        self.plan.job.leave_soon(cause or first_line(error))
        kept = self.rescue.save(theirs or error) if self.rescue else ""
        if cause is None:
            get_root_logger().error(f"{type(error).__name__}: {first_line(error)}\n{kept}".strip())
            return
        message = f"{cause}\n{kept}".strip()
        logs.note_in_file(message)
        raise UserError(message) from None

    def parse_options(self, root_path: str, is_train: bool) -> tuple[Options, Namespace]:
        """Upstream runs code from the file and from --force_yml, and checks nothing."""
        set_random_seed(self.opt["manual_seed"] + self.opt["rank"])
        return self.opt, Namespace(opt=str(self.plan.file))

    def make_exp_dirs(self, opt: Options) -> None:
        """Upstream moves aside even the folder of a live run. `take_home` has made ours."""

    def get_root_logger(self, **settings: Any) -> Any:
        """Upstream's prints a traceback for every line that a full disk refuses."""
        return logs.open_log(**settings)

    def load_resume_state(self, opt: Options) -> dict[str, Any] | None:
        """Upstream needs CUDA, trusts a torn state, and resumes only under the same name."""
        if self.plan.resume is None:
            return None
        epoch = self.plan.steps_taken // self.plan.steps_per_epoch
        return self.plan.resume.state | {"epoch": epoch}

    def mkdir_and_rename(self, path: str) -> None:
        """Upstream skips this for a name with "debug" in it. `init_tb_loggers` does it for all."""

    def copy_opt_file(self, opt_file: str, experiments_root: str) -> None:
        """Upstream crashes when given its own copy, and that copy lacks the forced values."""
        copy = Path(experiments_root, Path(opt_file).name)
        if self.opt["rank"] == 0 and not (
            copy.exists() and copy.resolve() == Path(opt_file).resolve()
        ):
            command = " ".join(shlex.join(sys.argv).splitlines())
            text = f"# CMD: {command}\n\n{as_yaml(self.plan.written)}"
            write_atomically(copy, text.encode(errors="replace"))

    def init_tb_loggers(self, opt: Options) -> Any:
        """Upstream is silent for a name with "debug" in it, draws replayed steps twice, and calls
        a function that wandb no longer has."""
        if self.wandb:
            get_root_logger().info(
                f"Use wandb logger with id={self.wandb.id}; project={self.wandb.project}."
            )
        if opt["rank"] == 0 and opt["logger"]["use_tb_logger"]:
            folder = self.root / "tb_logger" / opt["name"]
            if self.plan.resume is None and folder.exists():
                archive(folder)
            purge = self.plan.steps_taken + 1 if self.plan.resume else None
            self.tb_logger = self.cleanup.enter_context(logs.tensorboard(folder, purge))
        return self.tb_logger

    def MessageLogger(self, opt: Options, start_iter: int, tb_logger: Any) -> Any:
        """Upstream keeps the losses from TensorBoard for a name with "debug" in it."""
        lines = MessageLogger(opt, start_iter)
        lines.use_tb_logger = False

        def log(values: dict[str, Any]) -> None:
            step, rate = values["iter"], values["lrs"][0]
            lines(values)  # takes out all but the losses
            for name, value in (values | {"lr": rate}).items() if tb_logger else ():
                tb_logger.add_scalar(
                    f"losses/{name}" if name.startswith("l_") else name, value, step
                )

        log.reset_start_time = lines.reset_start_time  # type: ignore[attr-defined]
        return log

    def build_dataset(self, dataset_opt: Options) -> Any:
        """Upstream finds a bad file only on reaching it. The plan has checked every set."""
        key = next(key for key, section in self.opt["datasets"].items() if section is dataset_opt)
        get_root_logger().info(f"Dataset [{dataset_opt['type']}] - {dataset_opt['name']} is built.")
        return self.plan.datasets[key]

    def EnlargedSampler(
        self, dataset: Any, world_size: int, rank: int, ratio: int
    ) -> IterationSampler:
        """Upstream's epochs end short of `total_iter`, and a resumed one starts from its top."""
        return sampler_for(self.plan, range(self.plan.steps_taken, self.opt["train"]["total_iter"]))

    def build_dataloader(self, dataset: Any, dataset_opt: Options, **settings: Any) -> Any:
        """Upstream's workers repeat their crops each epoch, die of Ctrl-C and fill /dev/shm."""
        if dataset_opt["phase"] != "train":
            self.val_loaders.append(build_dataloader(dataset, dataset_opt, **settings))
            return self.val_loaders[-1]
        return training_loader(self.plan, settings["sampler"])

    def build_model(self, opt: Options) -> SafeModel:
        """Upstream's models ignore `fft_opt`, save unsafely and train on through a NaN."""
        self.model = assemble(opt)
        if continuity := self.plan.continuity:
            self.model.experiment_record = {
                "settings": continuity.settings,
                "history": continuity.history,
            }
        logger = get_root_logger()
        logger.info(f"Model [{type(self.model).__name__}] is created.")
        logger.info(self.plan.statement)
        if opt["is_train"]:  # here, they are not lost above the network's printout
            for note in self.plan.notes:
                logger.warning(note)
        return self.model

    def CPUPrefetcher(self, loader: Any) -> Feed:
        """Upstream hangs on a data error, and saves no state on a signal or at the end."""
        step, val = self.plan.steps_taken, self.opt["val"]
        if step and val and step % val["val_freq"] == 0:  # a state is saved before its validation
            for val_loader in self.val_loaders:
                self.model.validation(val_loader, step, self.tb_logger, val["save_img"])
        refill_pool(self.plan, self.model)
        self.rescue = Rescue(self.plan, self.model)
        return Feed(loader, self.plan, self.model, self.cleanup)
