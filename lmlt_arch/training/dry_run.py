"""One real step and validation, in memory, before a run touches the disk."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from basicsr.data import build_dataloader
from torch import Tensor
from torch.utils.data import Dataset

from lmlt_arch.common.errors import UserError, cause_of, error_context
from lmlt_arch.common.memory import host_memory_bytes
from lmlt_arch.models.assembly import assemble, takes_our_step
from lmlt_arch.models.base_model import SafeModel
from lmlt_arch.models.sr_model import TunedSRModel
from lmlt_arch.training.failures import SMALLER_PARTS, explained
from lmlt_arch.training.ignored_keys import refuse_ignored_keys, unread_keys
from lmlt_arch.training.loader import batches_from, sampler_for, training_loader
from lmlt_arch.training.logs import silenced
from lmlt_arch.training.plan import Plan
from lmlt_arch.training.speed_ups import SpeedUps


def try_out(plan: Plan) -> None:
    first = plan.opt["rank"] == 0
    if first:  # on a CPU, or with compiling, the trial can take minutes
        print(plan.statement, flush=True)
    try:
        with error_context(plan.file), silenced():
            _rehearse(plan)
    except UserError:
        for note in plan.notes if first else ():  # one of them may be the cause
            print(f"Warning: {note}")
        raise
    if plan.opt["num_gpu"]:
        gc.collect()
        torch.cuda.empty_cache()
    plan.job.highest(0)  # no rank moves a folder before all have passed


def next_batch(plan: Plan, device: torch.device) -> Any:
    workers = min(plan.opt["datasets"]["train"]["num_worker_per_gpu"], 1)
    sampler = sampler_for(plan, range(plan.steps_taken, plan.steps_taken + 1))
    with batches_from(
        training_loader(plan, sampler, num_worker_per_gpu=workers), device
    ) as batches:
        return next(batches)


@contextmanager
def _attempt(what: str, training: bool = False) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = explained(error, training) or f"{type(error).__name__}: {cause_of(error)}"
        raise UserError(f"{what} failed. {cause}") from None


def _rehearse(plan: Plan) -> None:
    opt, step = plan.opt, plan.steps_taken + 1
    speed_ups = SpeedUps(plan) if opt["is_train"] else None
    refuse_ignored_keys(opt)
    plan.notes += unread_keys(opt)
    with _attempt(f"Building {opt['model_type']}"):
        model = assemble(opt)
        model.writes = False
        if plan.resume:
            model.resume_training(deepcopy(plan.resume.state))  # an optimiser works in place
    if speed_ups and step <= opt["train"]["total_iter"]:
        with _attempt("A trial step", training=True), warnings.catch_warnings():
            warnings.filterwarnings("error", "Using a target size")  # a loss would broadcast
            batch = next_batch(plan, model.device)
            model.update_learning_rate(step, opt["train"]["warmup_iter"])
            model.feed_data(batch)
            if isinstance(model, TunedSRModel) and hasattr(model, "objective"):
                speed_ups.check(model)
            _check_activations(model)
            model.optimize_parameters(step)
        refuse_ignored_keys(opt, model.took_our_step)
        if fault := model.recent_losses.fault():
            raise UserError(f"In a trial step, the loss {fault[1]} is not finite ({fault[2]}).")
    for key, dataset in plan.datasets.items():
        if key != "train":
            with _attempt(f"A trial validation on datasets.{key}"):
                clips = hasattr(dataset, "data_info")  # video models score folder by folder
                loader = build_dataloader(
                    dataset if clips else _OneImage(dataset), opt["datasets"][key]
                )
                model.validation(loader, step, None, False)


class _OneImage(Dataset[Any]):
    """The largest, where that is known."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getattr__(self, name: str) -> Any:
        if name == "__getitems__":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> Any:
        return self.dataset[getattr(self.dataset, "largest", 0)]


def _check_activations(model: SafeModel) -> None:
    """A GPU raises an error when it is full, but the system would kill a run on the CPU."""
    if model.device.type != "cpu" or not takes_our_step(model.opt["model_type"]):
        return
    patches = min(model.opt["train"]["micro_batch_size"] or len(model.lq), len(model.lq))
    if patches <= 4:  # the probe would take about as much
        return
    one, two = (_kept_for_backward(model, model.lq[:count]) for count in (2, 3))
    needed = one + (two - one) * (patches - 2)
    if needed > host_memory_bytes():
        raise UserError(
            f"A step of {patches:,} patches needs at least {needed / 1e9:,.1f} GB, and this "
            f"machine has {host_memory_bytes() / 1e9:,.1f}. {SMALLER_PARTS}"
        )


def _kept_for_backward(model: SafeModel, lq: Tensor) -> int:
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
