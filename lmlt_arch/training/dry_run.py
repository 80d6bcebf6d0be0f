"""Takes one real training step and one validation in memory, before a run writes any file."""

import gc
import io
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from basicsr.data import build_dataloader
from torch import Tensor
from torch.utils.data import Subset

from lmlt_arch.common.errors import UserError, cause_of, error_context, suggestion
from lmlt_arch.common.memory import host_memory_bytes
from lmlt_arch.config.schema import TrainOptions, ValOptions
from lmlt_arch.models import build_model
from lmlt_arch.models.base_model import BaseModel
from lmlt_arch.models.sr_model import STEP_KEYS, SRModel
from lmlt_arch.training.failures import USE_MICRO_BATCHES, explain_failure
from lmlt_arch.training.job import highest
from lmlt_arch.training.loader import training_batches
from lmlt_arch.training.logs import silenced
from lmlt_arch.training.plan import Plan
from lmlt_arch.training.speed_ups import SpeedUps


def dry_run(plan: Plan) -> None:
    if plan.rank == 0:  # on a CPU, or with compiling, what follows can take minutes
        print(plan.describe_devices(), flush=True)
    try:
        with error_context(plan.file), silenced():
            _run_model(plan)
    except UserError:
        for note in plan.notes if plan.rank == 0 else ():  # one of them may be the cause
            print(f"Warning: {note}")
        raise
    if plan.num_gpu:
        gc.collect()
        torch.cuda.empty_cache()
    highest(0)  # no process moves a folder before all have passed


def batch_after(plan: Plan, done: int, device: torch.device) -> Any:
    workers = min(plan.options.datasets["train"].num_worker_per_gpu, 1)
    with training_batches(
        plan, range(done, done + 1), device, num_worker_per_gpu=workers
    ) as batches:
        return next(batches)


@contextmanager
def _attempt(what: str, is_train: bool = False) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = explain_failure(error, is_train) or f"{type(error).__name__}: {cause_of(error)}"
        raise UserError(f"{what} failed. {cause}") from None


def _run_model(plan: Plan) -> None:
    options, iteration, read_keys = plan.options, plan.start_iter + 1, set[str]()
    speed_ups, opt = SpeedUps(plan) if plan.is_train else None, plan.for_basicsr()
    opt |= {key: _recording(opt[key], read_keys) for key in ("train", "val") if opt[key]}
    with _attempt(f"Building {options.model_type}"):
        model = build_model(plan, opt)
        model.saves_files = False
        if plan.resume:
            model.resume_training(deepcopy(plan.resume.state))  # an optimizer works in place
    if options.val.self_ensemble and not isinstance(model, SRModel):
        raise UserError(f"val.self_ensemble: {options.model_type} would ignore this key.")
    if speed_ups and iteration <= options.train.total_iter:
        for done in [
            max(span.start, plan.start_iter) for span, _ in plan.stages() if span.stop >= iteration
        ]:
            what = "The dry run's training step"
            if options.train.stages:
                what += f" at iteration {done + 1:,}"
            with _attempt(what, is_train=True), warnings.catch_warnings():
                warnings.filterwarnings("error", "Using a target size")  # a loss would broadcast
                _train_once(plan, done, model, speed_ups)
        _check_state(model)
        # Models read these two keys when they are built, whether or not their step applies them.
        _refuse_ignored_keys(plan, model, read_keys - {"ema_decay", "fft_opt"})
        if fault := model.recent_losses.first_not_finite():
            raise UserError(f"In the dry run, the loss {fault[1]} is not finite ({fault[2]}).")
    for key in options.scored_sets:
        with _attempt(f"The dry run's validation on datasets.{key}"):
            loader = build_dataloader(_largest_image(plan.datasets[key]), opt["datasets"][key])
            model.validation(loader, iteration, None, False)
    sections = {"train": options.train if plan.is_train else None, "val": options.val}
    for name, section in sections.items():
        known = (TrainOptions if name == "train" else ValOptions).model_fields
        plan.notes += [
            f"{name}.{key}: {options.model_type} did not read this key. {suggestion(key, known)}"
            for key in (section.extra if section else ())
            if key not in (*read_keys, *model.supported_keys)
        ]


def _train_once(plan: Plan, done: int, model: BaseModel, speed_ups: SpeedUps) -> None:
    model.update_learning_rate(done + 1, plan.options.train.warmup_iter)
    model.feed_data(batch_after(plan, done, model.device))
    model.applied_keys.clear()
    if isinstance(model, SRModel) and hasattr(model, "forward_losses"):
        speed_ups.check(model)
    if model.step_owner() is SRModel:
        _check_memory(model)
    elif isinstance(fft := getattr(model, "cri_fft", None), torch.nn.Module):
        fft.register_forward_hook(lambda *_: model.applied_keys.add("fft_opt"))
    model.optimize_parameters(done + 1)


def _check_state(model: BaseModel) -> None:
    """Finds an optimizer or a scheduler that would keep the run from being resumed."""
    try:
        torch.save(model.training_state(0, 0), buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise UserError(
            "The run could not be resumed, since the state_dict() of its optimizer or scheduler "
            "holds more than tensors and Python's plain types. Pickled code is never loaded."
        ) from None


def _recording(section: dict[str, Any], read_keys: set[str]) -> dict[str, Any]:
    """Returns a copy of a section that notes which of its keys a model's own code reads."""

    class Recording(dict[str, Any]):
        def __getitem__(self, key: str) -> Any:
            read_keys.add(key)
            return super().__getitem__(key)

        def get(self, key: str, default: Any = None) -> Any:
            return self[key] if key in self else default  # noqa: SIM401

    return Recording(section)


def _refuse_ignored_keys(plan: Plan, model: BaseModel, read_keys: set[str]) -> None:
    """A model supports a key if it took our step, was seen to use the key, or declares it."""
    for key in STEP_KEYS:
        unset: tuple[Any, ...] = (TrainOptions.model_fields[key].default, False, [])
        is_supported = key in (*model.applied_keys, *read_keys, *model.supported_keys)
        if getattr(plan.options.train, key) not in unset and not is_supported:
            raise UserError(
                f"train.{key}: {plan.options.model_type} would ignore this key, since "
                f"{model.step_owner().__name__} has a step of its own. Remove the key, or call "
                "super().optimize_parameters. If the step does use it, list it in the class's "
                "supported_keys."
            )


def _largest_image(dataset: Any) -> Any:
    """Returns a set of only its largest image, or its first if the sizes are not known."""
    if hasattr(dataset, "data_info"):  # video models score whole folders
        return dataset
    subset = Subset(dataset, [getattr(dataset, "largest", 0)])
    vars(subset).update(vars(dataset) | vars(subset))  # models read `opt` and others from it
    return subset


def _check_memory(model: BaseModel) -> None:
    """A GPU raises an error when it is full, but the system would kill a run on the CPU."""
    patches = min(model.run_config.options.train.micro_batch_size or len(model.lq), len(model.lq))
    if model.device.type != "cpu" or patches <= 4:  # measuring takes about as much as four patches
        return
    two, three = (_saved_for_backward(model, model.lq[:count]) for count in (2, 3))
    if (needed := two + (three - two) * (patches - 2)) > host_memory_bytes():
        raise UserError(
            f"A step of {patches:,} patches needs at least {needed / 1e9:,.1f} GB, and this "
            f"machine has {host_memory_bytes() / 1e9:,.1f}. {USE_MICRO_BATCHES}"
        )


def _saved_for_backward(model: BaseModel, lq: Tensor) -> int:
    """Returns the bytes of the activations that a forward pass keeps."""
    storages = {}

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        torch.autocast("cpu", model.dtype, model.dtype != torch.float32),
    ):
        model.get_bare_model(model.net_g)(lq)
    return sum(storage.nbytes() for storage in storages.values())
