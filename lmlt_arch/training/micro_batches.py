"""Splits a batch that does not fit into micro-batches, if that leaves its gradients as they are.

All processes of a job take the same decisions, by the one that has the least memory.
"""

import math
from typing import NamedTuple

import torch
from basicsr.utils import set_random_seed
from torch import Tensor

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.memory import is_out_of_gpu_or_host_memory
from lmlt_arch.engine.devices import without_tf32
from lmlt_arch.engine.gradients import gradient_error
from lmlt_arch.engine.memory import USABLE_SHARE, LiveTensors, free_bytes
from lmlt_arch.engine.training import batch_norms
from lmlt_arch.models.sr_model import Losses, MicroBatch, SRModel, sum_losses
from lmlt_arch.training.eager_passes import (
    gradients_of,
    local_eager_step,
    trained_networks,
    without_dropout,
)
from lmlt_arch.training.job import highest, lowest, processes_on_this_machine

# The patches in a pass that measures.
FEWEST = 2
MOST = 8
# Between a few patches whole and in parts. Rounding can flip the sign of an L1 loss's gradient.
LOSS_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 0.02


class Memory(NamedTuple):
    """What the step needs and what it has, in bytes."""

    per_patch: float
    free: float

    @property
    def capacity(self) -> float:
        """The number of patches that fit at once, with room to spare."""
        return USABLE_SHARE * self.free / self.per_patch

    def describe(self, patches: int) -> str:
        needed = f"A step of {patches:,} patches needs about {_amount(patches * self.per_patch)}"
        return f"{needed}, and {_amount(self.free)} are free"


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(size, 0) / 1e6:.0f} MB"


def fit_micro_batches(model: SRModel) -> str | None:
    """Settles the micro-batches from the model's iteration on, and returns a line for the log."""
    config = model.run_config
    batch = len(model.lq)
    named = config.options.train.micro_batch_size
    patches = min(named or batch, batch)
    config.fitted_micro_batches[model.current_iter] = None
    memory = _measure(model, patches)
    if memory is None:
        return None
    facts = memory.describe(patches)
    # A compiled step often needs less than this estimate, and a full GPU kills no process.
    may_try = config.num_gpu > 0 and config.options.train.compile is True
    cannot_fit = patches * memory.per_patch > memory.free and not may_try
    if named:
        if cannot_fit:
            raise UserError(f"{facts}. Lower train.micro_batch_size, or remove the key.")
        return None

    size = _largest_that_runs(model, memory.capacity)
    if size == batch:
        return f"{facts}."
    reason = _why_not_split(model, memory.capacity)
    if reason:
        if cannot_fit:
            raise UserError(
                f"{facts}. Micro-batches would change the gradients, since {reason}. Lower the "
                f"batch size or gt_size. To accept that change, set train.micro_batch_size: {size}."
            )
        return f"{facts}. It stays whole, since {reason}."
    config.fitted_micro_batches[model.current_iter] = size
    return f"{facts}. It runs in {math.ceil(batch / size)} micro-batches of up to {size:,}."


def _measure(model: SRModel, patches: int) -> Memory | None:
    """Returns None if there is too little to split, or if the step cannot be measured.

    A pass over few patches gives an upper bound, since its fixed costs count as the patches' too.
    Only if that bound is too high does a pass over more patches give a closer one.
    """
    if patches <= FEWEST:
        return None
    with local_eager_step(model):
        memory = _memory_by(model, FEWEST)
        if memory and 2 * FEWEST <= memory.capacity < patches:
            memory = _memory_by(model, min(int(memory.capacity), MOST)) or memory
    return memory if memory and math.isfinite(memory.free) else None


def _memory_by(model: SRModel, patches: int) -> Memory | None:
    sizes: list[float] = [0]
    try:
        with LiveTensors(sizes.append):
            model.backward_micro_batch(model.micro_batch(0, patches))
    except Exception:  # if the step itself is at fault, its real pass says so
        sizes = [math.inf]
    peak = highest(max(sizes))
    free = lowest(_free_for_activations(model))
    return Memory(peak / patches, free) if 0 < peak < math.inf else None


def _free_for_activations(model: SRModel) -> float:
    config = model.run_config
    moments = 2 * sum(gradient.nbytes for gradient in gradients_of(model).values())  # as Adam's
    if not config.num_gpu:
        return free_bytes(model.device) / processes_on_this_machine() - moments
    if config.is_distributed:
        return free_bytes(model.device) - moments
    gpus = [torch.device("cuda", index) for index in range(config.num_gpu)]
    return len(gpus) * (min(map(free_bytes, gpus)) - moments)  # `DataParallel` shares them out


def even_size(batch: int, capacity: float) -> int:
    """Returns the size of the fewest micro-batches within the capacity, as equal as they can be."""
    parts = math.ceil(batch / max(int(capacity), 1))
    return math.ceil(batch / parts)


def _largest_that_runs(model: SRModel, capacity: float) -> int:
    """Tries the size that should fit, since the count leaves out the libraries' workspaces."""
    config = model.run_config
    batch = len(model.lq)
    size = even_size(batch, capacity)
    if config.devices > config.world_size or (size == batch and not config.num_gpu):
        return size  # the pass would use only one of the GPUs, or take long on a CPU
    while size > 1 and highest(_runs_out_of_memory(model, size)):
        size = even_size(batch, size - 1)
    return size


def _runs_out_of_memory(model: SRModel, patches: int) -> bool:
    try:
        with local_eager_step(model):
            model.backward_micro_batch(model.micro_batch(0, patches))
    except Exception as error:
        if not is_out_of_gpu_or_host_memory(error):
            raise
        return True
    return False


def _why_not_split(model: SRModel, capacity: float) -> str | None:
    """Compares a few patches as a whole with the same in two parts."""
    for name, network in trained_networks(model).items():
        if any(layer.training for layer in batch_norms(network)):
            return f"network_{name[-1]} has batch norm"
    patches = 4 if capacity >= MOST else FEWEST  # float32 may need twice the memory
    try:
        reason = _difference(model, model.micro_batch(0, patches)._replace(share=1))
    except Exception as error:
        if is_out_of_gpu_or_host_memory(error):
            raise
        reason = f"the step fails on a part of the batch ({first_line(error)})"
    return highest(reason or "") or None


def _difference(model: SRModel, whole: MicroBatch) -> str | None:
    network = model.get_bare_model(model.net_g)
    half = len(whole.lq) // 2
    halves = [_part(whole, slice(start, start + half)) for start in (0, half)]
    with without_dropout(network, whole.lq):  # the parts would draw other masks
        losses, gradients = _results(model, [whole])
        summed_losses, summed_gradients = _results(model, halves)
    for name, loss in losses.items():
        if not torch.isclose(summed_losses[name], loss, LOSS_TOLERANCE, 1e-7, equal_nan=True):
            return f"{name} depends on which patches are together"
    if gradient_error(summed_gradients, gradients) > GRADIENT_TOLERANCE:
        return "they depend on which patches are together"
    return None


def _part(whole: MicroBatch, patches: slice) -> MicroBatch:
    """Reuses the teachers' outputs, since another call of a teacher may round differently."""
    outputs = {name: output[patches] for name, output in whole.teacher_outputs.items()}
    lq = whole.lq[patches]
    return MicroBatch(lq, whole.gt[patches], outputs, len(lq) / len(whole.lq), is_last=True)


def _results(model: SRModel, parts: list[MicroBatch]) -> tuple[Losses, dict[str, Tensor]]:
    """Returns the sums of the parts' losses and gradients, in true float32."""

    def backward(part: MicroBatch) -> Losses:
        set_random_seed(0)  # a loss may draw one random shift for all patches
        return model.backward_micro_batch(part)

    with local_eager_step(model, torch.float32), without_tf32():
        return sum_losses(map(backward, parts)), gradients_of(model)
