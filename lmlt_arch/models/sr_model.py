"""The training step, from a batch to updated weights. Nothing in it waits for the GPU.

For each iteration, BasicSR calls `feed_data` and then `optimize_parameters`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, cast

import torch
from basicsr.archs import build_network
from basicsr.utils import get_root_logger
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lmlt_arch.config.components import build_loss
from lmlt_arch.config.schema import STEP, Component, TrainOptions
from lmlt_arch.config.stages import stages_of
from lmlt_arch.data.base_dataset import CLEAN_KEY, SET_KEY
from lmlt_arch.engine.devices import PRECISIONS
from lmlt_arch.engine.fast_path import FastPath, accelerate
from lmlt_arch.engine.gpu.attention import TritonAttention
from lmlt_arch.engine.training import CompiledLosses, ready_for_training
from lmlt_arch.models.criteria import Criterion, build_criteria, load_teacher, undo_normalization
from lmlt_arch.models.validation import ValidatingModel
from lmlt_arch.weights.input_range import InputRange
from lmlt_arch.weights.run_records import STATE_KEY

STEP_KEYS = [key for key, field in TrainOptions.model_fields.items() if STEP in field.metadata]
_SINGLE_LOSSES = {"l_pix": "cri_pix", "l_freq": "cri_fft", "l_percep": "cri_perceptual"}

Losses = dict[str, Tensor]
Network = Callable[[Tensor], Tensor]


class MicroBatch(NamedTuple):
    """The patches of one forward pass. That is the whole batch, if it fits in memory."""

    lq: Tensor
    gt: Tensor
    teacher_outputs: dict[str, Tensor]
    share: float  # of the whole batch
    is_last: bool


def autocast_forward(
    network: Callable[[Any], Tensor], images: Tensor | list[Tensor], dtype: torch.dtype
) -> Tensor:
    with torch.autocast(images[0].device.type, dtype, dtype != torch.float32):
        output = network(images)
    return output.float()


def compute_losses(output: Tensor, criteria: list[Criterion], batch: MicroBatch) -> Losses:
    """Returns each loss, weighted so that the micro-batches add up to the whole batch."""
    losses: Losses = {}
    for criterion in criteria:
        target = batch.teacher_outputs[criterion.teacher] if criterion.teacher else batch.gt
        weight = 1 if getattr(criterion.loss, "reduction", "mean") == "sum" else batch.share
        for name, value in criterion.terms(output, target).items():
            if name in losses:
                raise ValueError(f"Two losses are logged as {name}. Give one another `name`.")
            losses[name] = value * weight
    return losses


def forward_losses(
    network: Network, criteria: list[Criterion], batch: MicroBatch, dtype: torch.dtype
) -> Losses:
    """Runs the network and its losses. It is one function so that it compiles as one graph."""
    return compute_losses(autocast_forward(network, batch.lq, dtype), criteria, batch)


def sum_losses(parts: Iterable[Losses]) -> Losses:
    totals: Losses = {}
    for losses in parts:
        totals = {name: totals.get(name, 0) + loss.detach() for name, loss in losses.items()}
    return totals


class SRModel(ValidatingModel):
    def feed_data(self, data: dict[str, Any]) -> None:
        self.lq = data["lq"].to(self.device, non_blocking=True)
        if "gt" in data:
            self.gt = data["gt"].to(self.device, non_blocking=True)
        elif hasattr(self, "gt"):  # it belongs to the last training batch
            del self.gt
        self._sets = data.get(SET_KEY)
        if CLEAN_KEY in data:
            self._clean_lq = data[CLEAN_KEY].to(self.device, non_blocking=True)

    def optimize_parameters(self, current_iter: int) -> None:
        self.optimizer_g.zero_grad()
        totals = sum_losses(map(self.backward_micro_batch, self.micro_batches()))
        self._update_weights(totals, [self.optimizer_g])

    def backward_micro_batch(self, batch: MicroBatch) -> Losses:
        """Adds the gradients of these patches to those that the weights hold."""
        with self._sync_gradients_if(batch.is_last, self.net_g):
            losses = self.forward_losses(self.net_g, self.step_criteria(), batch, self.dtype)
            # Copied first, since the backward pass of a CUDA graph may use their memory again.
            values = {name: loss.detach().clone() for name, loss in losses.items()}
            self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        return values

    def step_criteria(self) -> list[Criterion]:
        """Subclasses may replace BasicSR's `cri_` attributes, so they are read every time."""
        started = [after for after in self._later_criteria if after < self.current_iter]
        if started:
            return self._later_criteria[started[-1]]
        single = [Criterion(name, getattr(self, key, None)) for name, key in _SINGLE_LOSSES.items()]
        return [each for each in single if each.loss is not None] + self._listed_criteria

    def micro_batches(self) -> Iterator[MicroBatch]:
        size = self.run_config.micro_batch_size(self.current_iter) or len(self.lq)
        for start in range(0, len(self.lq), size):
            yield self.micro_batch(start, size)

    def micro_batch(self, start: int, size: int) -> MicroBatch:
        part = slice(start, start + size)
        lq = self.lq[part]
        seen = self._clean_lq[part] if self.run_config.options.train.teacher_input else lq
        names = dict.fromkeys(each.teacher for each in self.step_criteria() if each.teacher)
        outputs = {name: self._taught(name, seen) for name in names}
        gt = self.gt[part]
        replay = self.run_config.options.train.replay
        if replay and self._sets:
            rows = zip(self._sets[part], self._taught(replay.teacher, lq), gt, strict=True)
            gt = torch.stack([old if int(at) == replay.set else true for at, old, true in rows])
        total = len(self.lq)
        return MicroBatch(lq, gt, outputs, len(lq) / total, part.stop >= total)

    @torch.no_grad()
    def _taught(self, teacher: str, images: Tensor) -> Tensor:
        """Teachers take images in 0 to 1, whatever the student takes."""
        scaling = self._input_range
        return scaling.normalize(self._teachers[teacher](scaling.denormalize(images)))

    def _sync_gradients_if(self, sync: bool, network: nn.Module) -> AbstractContextManager[None]:
        """Under DDP, the ranks exchange gradients only in the last backward pass."""
        is_parallel = isinstance(network, DistributedDataParallel)
        return network.no_sync() if is_parallel and not sync else nullcontext()  # type: ignore[operator]

    def _update_weights(self, losses: Losses, optimizers: list[Any]) -> None:
        """Clips the gradients, steps the optimizers and updates the EMA.

        The host sees a NaN loss only at the next log line. Until then the device skips the updates.
        """
        self.applied_keys.update(STEP_KEYS)
        self.log_dict = self.reduce_loss_dict(losses)
        diverged = self.recent_losses.diverged
        for optimizer in optimizers:
            weights = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
            if self.scaler.is_enabled() and weights:  # the scaler skips gradients with a NaN
                weights[0].grad.masked_fill_(diverged, torch.nan)
            max_norm = self.run_config.options.train.grad_clip
            if max_norm:
                self.scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(weights, max_norm)
            if not self.scaler.is_enabled():
                if optimizer.defaults.get("fused"):
                    optimizer.found_inf = diverged.float()
                else:
                    for weight in weights:
                        weight.grad.masked_fill_(diverged, 0)
            self.scaler.step(optimizer)
        self.scaler.update()
        if self.ema_decay > 0:
            self.model_ema(self.ema_decay)

    # The rest sets the step up, and saves and restores its loss scaler.

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        # A subclass may replace `init_training_settings`, and still inherit our step.
        inherits_step = issubclass(self.step_owner(), SRModel)
        if self.is_train and inherits_step and not hasattr(self, "forward_losses"):
            self._set_up_step()

    def init_training_settings(self) -> None:
        """Upstream's refuses a run whose only losses are in `fft_opt` or `losses`."""
        config = self.run_config
        train = self.run_config.options.train
        self.net_g.train()
        self.ema_decay = train.ema_decay
        if self.ema_decay > 0:
            get_root_logger().info(f"Use Exponential Moving Average with decay: {self.ema_decay}")
            self.net_g_ema = build_network(self.opt["network_g"]).to(self.device).eval()
            path = self.opt["path"].get("pretrain_network_g")
            if path:
                self.load_network(self.net_g_ema, path, config.options.path.strict_load_g)
            else:
                self.model_ema(0)
        self.cri_pix = self._build_loss(train.pixel_opt)
        self.cri_perceptual = self._build_loss(train.perceptual_opt)
        self.setup_optimizers()
        self.setup_schedulers()
        self._set_up_step()

    def _build_loss(self, section: Component | None) -> nn.Module | None:
        return build_loss(section).to(self.device) if section else None

    def _set_up_step(self) -> None:
        train = self.run_config.options.train
        logger = get_root_logger()
        self.cri_fft = self._build_loss(train.fft_opt)
        self._listed_criteria = build_criteria(train, self.device)
        self._later_criteria = {  # by the iteration after which they replace all others
            stage.iterations.start: build_criteria(stage.options.train, self.device)
            for stage, changes in zip(
                stages_of(self.run_config.options)[1:], train.stages or (), strict=True
            )
            if changes.losses
        }
        self._input_range = InputRange.read(self.run_config.checkpoint_record)
        first = [getattr(self, key, None) for key in _SINGLE_LOSSES.values()]
        listed = itertools.chain(self._listed_criteria, *self._later_criteria.values())
        for loss in (*first, *(criterion.loss for criterion in listed)):
            undo_normalization(loss, self._input_range)
        self._teachers = {
            name: accelerate(load_teacher(name).network.to(self.device), train.precision)
            for name in train.teachers
        }
        for name, teacher in self._teachers.items():
            cast(FastPath, teacher.forward).checks_results = False  # a NaN shows in the losses
            logger.info(f"The teacher {name} runs with {teacher.describe()}.")
        self.dtype = PRECISIONS[train.precision]
        self.scaler = torch.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        network = self.get_bare_model(self.net_g)
        self.kernel_layers = ready_for_training(network, train.precision, train.kernel)
        self.set_up_forward()
        summary = f"in {train.precision}, {'compiled' if train.compile is True else 'not compiled'}"
        if TritonAttention in self.kernel_layers.values():
            summary += ", with the Triton kernel"
        elif self.kernel_layers and train.compile is not True:  # the compiler leaves it out
            summary += ", with the CPU kernel"
        logger.info(f"The training step runs {summary}.")

    def set_up_forward(self) -> None:
        config = self.run_config
        self.forward_losses: Callable[..., Losses] = forward_losses
        if config.options.train.compile is True:
            self.forward_losses = CompiledLosses(forward_losses, config.replays_cuda_graphs)

    def _own_state(self) -> dict[str, Any]:
        scaler = {"scaler": self.scaler.state_dict()} if hasattr(self, "scaler") else {}
        return super()._own_state() | scaler

    def resume_training(self, resume_state: dict[str, Any]) -> None:
        super().resume_training(resume_state)
        scaler = resume_state[STATE_KEY]["scaler"]
        if scaler:
            self.scaler.load_state_dict(scaler)
