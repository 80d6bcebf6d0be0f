"""Every replacement of a BasicSR function, each with the upstream fault that it answers.

BasicSR's `train_pipeline` and `test_pipeline` do the work. A `Run` lends them these parts, under
the names that they look up in their own modules, for the length of one call.
"""

import importlib
import logging
import shlex
import shutil
import sys
from argparse import Namespace
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest.mock import patch

from basicsr.data import build_dataloader
from basicsr.models.base_model import BaseModel
from basicsr.models.sr_model import SRModel
from basicsr.utils import (
    MessageLogger,
    get_root_logger,
    init_wandb_logger,
    make_exp_dirs,
    mkdir_and_rename,
    set_random_seed,
)
from basicsr.utils.logger import initialized_logger
from basicsr.utils.registry import MODEL_REGISTRY

from lmlt_arch.common.files import STAGING_PREFIX, write_atomically
from lmlt_arch.plugin.options.option_file import Options, as_yaml
from lmlt_arch.plugin.preflight.plan import Plan
from lmlt_arch.plugin.run.base_model import SafeModel
from lmlt_arch.plugin.run.feed import Feed
from lmlt_arch.plugin.run.sampling import Seeded, StepSampler, collate, shield_worker
from lmlt_arch.plugin.run.sr_model import TunedSRModel

_SHARED = ("parse_options", "build_dataset", "build_model")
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
        self.val_loaders: list[Any] = []

    def execute(self) -> None:
        kind = "train" if self.opt["is_train"] else "test"
        module = importlib.import_module(f"basicsr.{kind}")
        names = (*_SHARED, *_TRAINING) if self.opt["is_train"] else _SHARED
        _forget_logger()
        with self.cleanup, patch.multiple(module, **{name: getattr(self, name) for name in names}):
            getattr(module, f"{kind}_pipeline")(str(self.root))

    def parse_options(self, root_path: str, is_train: bool) -> tuple[Options, Namespace]:
        """Upstream runs code from the file and from --force_yml, and checks nothing."""
        set_random_seed(self.opt["manual_seed"] + self.opt["rank"])
        return self.opt, Namespace(opt=str(self.plan.file))

    def load_resume_state(self, opt: Options) -> dict[str, Any] | None:
        """Upstream needs CUDA, trusts a torn state, and resumes only under the same name."""
        resume, home = self.plan.resume, self.plan.home
        if resume is None:
            return None
        if opt["rank"] == 0:
            own = (
                home.resolve() in path.resolve().parents
                for path in (resume.path, *resume.weights.values())
            )
            if not any(own):
                make_exp_dirs(opt)
            for leftover in home.glob(f"*/{STAGING_PREFIX}*"):  # of a kill during a save
                shutil.rmtree(leftover)
        return resume.state | {"epoch": self.plan.steps_taken // self.plan.steps_per_epoch}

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
        """Upstream is silent for a name with "debug" in it, and draws replayed steps twice."""
        if opt["rank"] == 0 and opt["logger"]["use_tb_logger"]:
            from torch.utils.tensorboard import SummaryWriter  # slow to import

            if (opt["logger"]["wandb"] or {}).get("project"):
                init_wandb_logger(opt)
            folder = str(self.root / "tb_logger" / opt["name"])
            if self.plan.resume is None:
                mkdir_and_rename(folder)
            purge = self.plan.steps_taken + 1 if self.plan.resume else None
            self.tb_logger = self.cleanup.enter_context(SummaryWriter(folder, purge_step=purge))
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

    def EnlargedSampler(self, dataset: Any, world_size: int, rank: int, ratio: int) -> StepSampler:
        """Upstream's epochs end short of `total_iter`, and a resumed one starts from its top."""
        steps = range(self.plan.steps_taken, self.opt["train"]["total_iter"])
        return StepSampler(
            len(dataset), self.plan.batch, rank, world_size, self.opt["manual_seed"], steps
        )

    def build_dataloader(self, dataset: Any, dataset_opt: Options, **settings: Any) -> Any:
        """Upstream's workers repeat their crops each epoch, and die of Ctrl-C."""
        if dataset_opt["phase"] != "train":
            self.val_loaders.append(build_dataloader(dataset, dataset_opt, **settings))
            return self.val_loaders[-1]
        loader = build_dataloader(Seeded(dataset), dataset_opt, **settings)
        loader.worker_init_fn, loader.collate_fn = shield_worker, collate
        return loader

    def build_model(self, opt: Options) -> SafeModel:
        """Upstream's models ignore `fft_opt`, save unsafely and train on through a NaN. Ours go
        beneath the class that the file names, so that its own methods still come first."""
        named = MODEL_REGISTRY.get(opt["model_type"])
        bases: tuple[type, ...] = (named,)
        if issubclass(named, BaseModel):
            ours = TunedSRModel if issubclass(named, SRModel) else SafeModel
            bases = (ours,) if named is SRModel else (named, ours)
        self.model = type(named.__name__, bases, {})(deepcopy(opt))
        logger = get_root_logger()
        logger.info(f"Model [{named.__name__}] is created.")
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
        return Feed(loader, self.plan, self.model, self.cleanup)


def _forget_logger() -> None:
    """Upstream opens a log file only if nothing in the process has logged before."""
    initialized_logger.pop("basicsr", None)
    logger = logging.getLogger("basicsr")
    for handler in list(logger.handlers):
        logger.removeHandler(handler)
        handler.close()
