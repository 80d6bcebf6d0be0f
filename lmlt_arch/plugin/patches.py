"""Every change that we make to BasicSR 1.4.2, each with the fault that it answers.

`import lmlt_arch` imports this file, so it imports torch and BasicSR only inside its functions.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lmlt_arch.config.run_config import RunConfig
    from lmlt_arch.training.plan import Plan
    from lmlt_arch.training.run import Run

ARCHS = "basicsr.archs"


def run_pipeline(plan: "Plan") -> "Run":
    """Calls BasicSR's `train_pipeline` or `test_pipeline`, with our parts in their places."""
    from lmlt_arch.training.dry_run import dry_run
    from lmlt_arch.training.gains import log_gains
    from lmlt_arch.training.run import Run

    name = "train" if plan.is_train else "test"
    module = importlib.import_module(f"basicsr.{name}")
    with real_esrgan_on_cpu(plan):
        dry_run(plan)
        run = Run(plan)
        parts = {key: part for key, part in _pipeline_parts(run).items() if hasattr(module, key)}
        with _replaced(module, **parts), run.started():
            getattr(module, f"{name}_pipeline")(str(Path.cwd()))
            log_gains(plan, run.model)
    return run


def _pipeline_parts(run: "Run") -> dict[str, Any]:
    """Returns our parts, by the names that the pipelines look up. Each comment is on BasicSR's."""
    from lmlt_arch.training import logs
    from lmlt_arch.training.between_iterations import Epoch

    plan = run.plan

    def prefetcher(epoch: Epoch) -> SimpleNamespace:
        return SimpleNamespace(reset=lambda: None, next=run.start_iterating(epoch).next_batch)

    return {
        # It runs code from the option file and from --force_yml, and checks nothing.
        "parse_options": lambda *_, **__: (run.opt, SimpleNamespace(opt=plan.file)),
        # They move aside even the folder of a live run, and the copy of the option file lacks the
        # forced values. `Run.started` does their work.
        **dict.fromkeys(("make_exp_dirs", "mkdir_and_rename", "copy_opt_file"), lambda *_: None),
        # It opens no file if anything has logged before, and goes on when the disk is full.
        "get_root_logger": lambda log_file, **_: logs.open_log(log_file, plan.rank == 0),
        # It needs CUDA, trusts a corrupt state, and resumes only under the same name.
        "load_resume_state": lambda _: run.resume_state(),
        # Both are silent if the name contains "debug". The first also draws the iterations that a
        # resumed run repeats twice, and calls a function that wandb no longer has.
        "init_tb_loggers": lambda _: run.open_tensorboard(),
        "MessageLogger": logs.IterationLogger,
        # Its data sets meet a bad file only when they reach it.
        "build_dataset": run.dataset,
        # Its epochs end short of `total_iter`, and a resumed epoch starts again from its top.
        "EnlargedSampler": lambda *_: Epoch(),
        # Its workers repeat their crops in every epoch, die of Ctrl-C, and fill /dev/shm.
        "build_dataloader": run.loader,
        # Its models ignore `fft_opt`, can leave half a checkpoint, and train on through a NaN.
        "build_model": lambda _: run.build_model(),
        # The loop has no hook between iterations but its call for the next batch. Without one, a
        # run would save no state on a signal or at its end.
        "CPUPrefetcher": prefetcher,
    }


@contextmanager
def real_esrgan_on_cpu(config: "RunConfig") -> Iterator[None]:
    """BasicSR's Real-ESRGAN models call `.cuda()` even in a run on the CPU."""
    from basicsr.utils import DiffJPEG
    from torch import Tensor

    from lmlt_arch.models import keeps_a_pool, model_class

    with ExitStack() as stack:
        if not config.num_gpu and keeps_a_pool(model_class(config.options.model_type)):
            jpeg = DiffJPEG.forward

            def contiguous_jpeg(*arguments: Any, **settings: Any) -> Tensor:
                return jpeg(*arguments, **settings).contiguous()  # `filter2D` takes a view of it

            stack.enter_context(_replaced(Tensor, cuda=lambda tensor, *_: tensor))
            stack.enter_context(_replaced(DiffJPEG, forward=contiguous_jpeg))
        yield


@contextmanager
def as_archs_of_basicsr(siblings: list[str], is_refused: Callable[[str], Any]) -> Iterator[None]:
    """A fork's arch files import one another from `basicsr.archs`, which fails in custom/.

    Inside the block, `basicsr.archs.NAME` means the sibling module that is called NAME.
    Forks also copy and edit BasicSR's own files. Such a copy takes the place of the original
    while this lasts. If it registers a taken name that option files cannot use anyway, because
    `is_refused` says so, the registration is skipped.
    """
    archs = importlib.import_module(ARCHS)
    registry = archs.ARCH_REGISTRY
    register = registry._do_register

    def register_unless_taken(name: str, network: Any, suffix: str | None = None) -> None:
        owner = dict(iter(registry)).get(f"{name}_{suffix}" if suffix else name)
        is_copy = owner and owner.__module__.startswith(ARCHS) and is_refused(name)
        if not is_copy:
            register(name, network, suffix)

    with _replaced(registry, _do_register=register_unless_taken), ExitStack() as undo:
        for sibling in siblings:
            stem = sibling.rpartition(".")[2]
            original = sys.modules.get(f"{ARCHS}.{stem}")
            if original or not hasattr(archs, stem):  # such as `build_network`
                _put(archs, stem, _view(sibling, stem, original))
            if original:
                undo.callback(_put, archs, stem, original)
        yield


def _put(archs: ModuleType, stem: str, module: ModuleType) -> None:
    vars(archs)[stem] = sys.modules[f"{ARCHS}.{stem}"] = module


def _view(sibling: str, stem: str, original: ModuleType | None) -> ModuleType:
    """Returns a module that imports the sibling when it is used. The original fills any gaps."""

    def attribute(name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        found = vars(original or view) | vars(importlib.import_module(sibling))
        found.setdefault("__all__", [key for key in found if not key.startswith("_")])
        if name not in found:
            raise AttributeError(f"module {sibling!r} has no attribute {name!r}")
        return found[name]

    view = ModuleType(f"{ARCHS}.{stem}")
    vars(view)["__getattr__"] = attribute
    return view


@contextmanager
def _replaced(owner: Any, **replacements: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for name, replacement in replacements.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


# The last two stay in place, for scripts that import this package and then call BasicSR themselves.


def make_importable() -> None:
    """BasicSR imports one function from a module that torchvision has since removed."""
    importlib.import_module("lmlt_arch.images.opencv")  # it explains a missing system library
    removed = "torchvision.transforms.functional_tensor"
    if removed not in sys.modules and importlib.util.find_spec(removed) is None:
        sys.modules[removed] = importlib.import_module("torchvision.transforms.functional")


def add_fft_loss_to_srmodel() -> None:
    """BasicSR's `SRModel` ignores `train.fft_opt`."""
    from basicsr.losses import build_loss
    from basicsr.models.sr_model import SRModel

    upstream = SRModel.init_training_settings

    def init_training_settings(self: Any) -> None:
        section = dict(self.opt["train"].get("fft_opt") or {})
        upstream(self)
        if not section or type(self).optimize_parameters is not SRModel.optimize_parameters:
            return
        pixel = self.cri_pix
        fft = build_loss(section)
        reduce = self.reduce_loss_dict
        terms = {}
        if any(type(v) is type(fft) for key, v in vars(self).items() if key != "cri_pix"):
            return  # this is a fork that has built the loss itself

        def both(output: Any, gt: Any) -> Any:
            terms["l_freq"] = fft(output, gt)
            terms["l_pix"] = pixel(output, gt) if pixel else 0 * terms["l_freq"]
            return terms["l_pix"] + terms["l_freq"]

        self.cri_pix = both
        self.reduce_loss_dict = lambda losses: reduce(losses | terms)

    SRModel.init_training_settings = init_training_settings
