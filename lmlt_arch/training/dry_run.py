"""Takes one real training step and one validation in memory, before a run writes any file."""

import gc
import io
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from typing import Any

import torch
from basicsr.data import build_dataloader
from torch.utils.data import Subset

from lmlt_arch.common.errors import UserError, cause_of, error_context, suggestion
from lmlt_arch.config.schema import TrainOptions, ValOptions
from lmlt_arch.models import build_model
from lmlt_arch.models.base_model import BaseModel
from lmlt_arch.models.sr_model import STEP_KEYS, SRModel
from lmlt_arch.training.eager_passes import reaches_our_step
from lmlt_arch.training.failures import explain_failure
from lmlt_arch.training.job import barrier
from lmlt_arch.training.loader import training_batches
from lmlt_arch.training.logs import silenced
from lmlt_arch.training.micro_batches import fit_micro_batches
from lmlt_arch.training.plan import Plan
from lmlt_arch.training.speed_ups import PrecisionChanged, SpeedUps


def dry_run(plan: Plan) -> None:
    if plan.rank == 0:  # on a CPU, or with compiling, what follows can take minutes
        print(plan.describe_devices(), flush=True)
    try:
        with error_context(plan.file), silenced():
            _run_until_settled(plan)
    except UserError:
        if plan.rank == 0:
            for note in plan.notes:  # one of them may be the cause
                print(f"Warning: {note}")
        raise
    if plan.num_gpu:
        gc.collect()
        torch.cuda.empty_cache()
    barrier()  # no process moves a folder before all have passed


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
    except (UserError, PrecisionChanged):
        raise
    except Exception as error:
        cause = explain_failure(error, is_train) or f"{type(error).__name__}: {cause_of(error)}"
        raise UserError(f"{what} failed. {cause}") from None


def _run_until_settled(plan: Plan) -> None:
    if not plan.is_train:
        return _run_model(plan, None)
    # BasicSR sets it only later, but cuDNN keeps the algorithm that it first picked for a shape.
    torch.backends.cudnn.benchmark = True
    speed_ups = SpeedUps(plan)
    with suppress(PrecisionChanged):
        return _run_model(plan, speed_ups)
    gc.collect()  # the first model
    plan.choices.clear()
    _run_model(plan, speed_ups)


def _run_model(plan: Plan, speed_ups: SpeedUps | None) -> None:
    options = plan.options
    iteration = plan.start_iter + 1
    read_keys: set[str] = set()
    opt = plan.for_basicsr()
    opt |= {key: _recording(opt[key], read_keys) for key in ("train", "val") if opt[key]}
    with _attempt(f"Building {options.model_type}"):
        model = build_model(plan, opt)
        model.saves_files = False
        if plan.resume:
            model.resume_training(deepcopy(plan.resume.state))  # an optimizer works in place
    if options.val.self_ensemble and not isinstance(model, SRModel):
        raise UserError(f"val.self_ensemble: {options.model_type} would ignore this key.")
    if speed_ups and iteration <= options.train.total_iter:
        _train(plan, model, speed_ups)
        _check_state(model)
        # Models read these two keys when they are built, whether or not their step applies them.
        _refuse_ignored_keys(plan, model, read_keys - {"ema_decay", "fft_opt"})
        fault = model.recent_losses.first_not_finite()
        if fault:
            raise UserError(f"In the dry run, the loss {fault[1]} is not finite ({fault[2]}).")
    for key in options.scored_sets:
        with _attempt(f"The dry run's validation on datasets.{key}"):
            loader = build_dataloader(_largest_image(plan.datasets[key]), opt["datasets"][key])
            model.validation(loader, iteration, None, False)
    sections = {"train": options.train if plan.is_train else None, "val": options.val}
    for name, section in sections.items():
        known = (TrainOptions if name == "train" else ValOptions).model_fields
        if section is None:
            continue
        plan.notes += [
            f"{name}.{key}: {options.model_type} did not read this key. {suggestion(key, known)}"
            for key in section.extra
            if key not in (*read_keys, *model.supported_keys)
        ]


def _train(plan: Plan, model: Any, speed_ups: SpeedUps) -> None:
    """Takes one step in each stage that is left. The memory of all is settled before the first."""
    fft = getattr(model, "cri_fft", None)
    if model.step_owner() is not SRModel and isinstance(fft, torch.nn.Module):
        fft.register_forward_hook(lambda *_: model.applied_keys.add("fft_opt"))
    has_speed_ups = isinstance(model, SRModel) and hasattr(model, "forward_losses")
    if has_speed_ups:
        speed_ups.check_kernel(model)

    stages = [range(max(span.start, plan.start_iter), span.stop) for span, _ in plan.stages()]
    stages = sorted(filter(None, stages), key=len, reverse=True)  # the longest picks the kernel
    batches = {}  # for our step, by iteration
    for stage in stages:
        iteration = stage.start + 1
        with _training_step(plan, iteration):
            batch = batch_after(plan, stage.start, model.device)
            _feed(plan, model, iteration, batch)
            if reaches_our_step(model, iteration):
                batches[iteration] = batch
                _settle_eager_step(plan, model, speed_ups, picks_kernel=stage is stages[0])
            elif has_speed_ups and stage is stages[0]:
                speed_ups.drops_slower_kernel(model)

    for iteration in sorted(batches):
        with _training_step(plan, iteration):
            speed_ups.watch_compiled_step(model)
            _feed(plan, model, iteration, batches.pop(iteration))
            model.optimize_parameters(iteration)


def _settle_eager_step(plan: Plan, model: SRModel, speed_ups: SpeedUps, picks_kernel: bool) -> None:
    memory = fit_micro_batches(model)
    if picks_kernel and speed_ups.drops_slower_kernel(model):
        memory = fit_micro_batches(model)  # PyTorch's layers keep more
    speed_ups.check_precision(model)
    if memory:
        start = f"From iteration {model.current_iter:,}: " if plan.options.train.stages else ""
        plan.choices.append(start + memory)


@contextmanager
def _training_step(plan: Plan, iteration: int) -> Iterator[None]:
    what = "The dry run's training step"
    if plan.options.train.stages:
        what += f" at iteration {iteration:,}"
    with _attempt(what, is_train=True), warnings.catch_warnings():
        warnings.filterwarnings("error", "Using a target size")  # a loss would broadcast
        yield


def _feed(plan: Plan, model: BaseModel, iteration: int, batch: Any) -> None:
    model.update_learning_rate(iteration, plan.options.train.warmup_iter)
    model.feed_data(copy(batch))
    model.applied_keys.clear()


def _check_state(model: BaseModel) -> None:
    """Finds an optimizer or a scheduler that would keep the run from being resumed."""
    try:
        buffer = io.BytesIO()
        torch.save(model.training_state(0, 0), buffer)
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
