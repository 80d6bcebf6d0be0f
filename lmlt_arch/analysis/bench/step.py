"""Times a recipe's training step under one combination of options, in a fresh process."""

import random
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from lmlt_arch.analysis.bench.memory import Peak
from lmlt_arch.analysis.bench.plain import Plain
from lmlt_arch.config.optimization import optimizer_class
from lmlt_arch.config.run_config import RunConfig
from lmlt_arch.engine.devices import without_tf32
from lmlt_arch.engine.timing import seconds_per_call
from lmlt_arch.families.layers import Array
from lmlt_arch.models import build_model
from lmlt_arch.models.sr_model import SRModel, forward_losses
from lmlt_arch.plugin.patches import real_esrgan_on_cpu
from lmlt_arch.training.eager_passes import draws_at_random
from lmlt_arch.training.logs import silenced
from lmlt_arch.training.micro_batches import fit_micro_batches
from lmlt_arch.training.speed_ups import GRAPH_CALLS

ROUND_SECONDS = 0.25  # steps are queued for about this long before the device is waited for
SCALER_TRIES = 20  # float16 starts with a loss scale that may overflow, and halves it each step

Gradients = dict[str, Array]


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median
    spread: float  # slowest less fastest, over the median
    peak_bytes: int | None
    start_seconds: float  # of the steps before those, which include compiling


def reference_gradients(config: RunConfig, batch: dict[str, Array], threads: int) -> Gradients:
    """Returns the reference gradients, in true float32 without TF32."""
    with silenced(), without_tf32():
        model = _model(config, batch, threads)
        return _gradients(model, stepped=False)


def measure(
    config: RunConfig, batch: dict[str, Array], threads: int, rounds: int, plain: bool
) -> tuple[Timing, Gradients | None]:
    """Times the step. The learning rate is zero, so all combinations keep the same weights."""
    warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
    torch.backends.cudnn.benchmark = True  # as BasicSR sets it
    peak = Peak(config.device)
    with silenced():
        model = _model(config, batch, threads)
        if not plain:  # as a run would
            fit_micro_batches(model)
            model.set_up_forward()
            peak.restart()
        step = authors_step(model) if plain else lambda: model.optimize_parameters(1)
        timing = time_step(step, rounds, peak)
        return timing, None if plain else _gradients(model, stepped=True)


def time_step(step: Callable[[], None], rounds: int, peak: Peak) -> Timing:
    seconds = partial(seconds_per_call, step, device=peak.device)
    on_gpu = peak.device.type == "cuda"
    warm_up = [seconds(1) for _ in range(GRAPH_CALLS if on_gpu else 1)]
    steps = max(round(ROUND_SECONDS / seconds(1)), 1) if on_gpu else 1
    times = [seconds(steps) for _ in range(rounds)]
    median = statistics.median(times)
    spread = (max(times) - min(times)) / median
    return Timing(median, spread, peak.bytes(reserved=True), sum(warm_up))


def _model(config: RunConfig, batch: dict[str, Array], threads: int) -> SRModel:
    torch.set_num_threads(threads)
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # a model may degrade its batch
        seed(config.seed)
    with real_esrgan_on_cpu(config):
        model = cast(SRModel, build_model(config))
        model.feed_data({key: torch.from_numpy(pixels) for key, pixels in batch.items()})
    for group in model.optimizer_g.param_groups:
        group["lr"] = 0.0
    return model


def authors_step(model: SRModel) -> Callable[[], None]:
    """Returns upstream BasicSR's step: the plain network, no fused optimizer, each loss read."""
    network = Plain(model.net_g)
    section = model.run_config.options.train.optim_g
    optimizer = optimizer_class(section.type)(network.parameters(), **section.extra | {"lr": 0.0})
    criteria = model.step_criteria()

    def step() -> None:
        optimizer.zero_grad()
        for batch in model.micro_batches():
            losses = forward_losses(network, criteria, batch, torch.float32)
            cast(Tensor, sum(losses.values())).backward()
        optimizer.step()
        for loss in losses.values():
            loss.item()
        if model.ema_decay > 0:
            model.model_ema(model.ema_decay)

    return step


def _gradients(model: SRModel, stepped: bool) -> Gradients:
    """Returns the gradients that the optimizer was last given."""
    if draws_at_random(model.net_g, model.lq):  # the compiler draws other masks
        model.net_g.eval()
        stepped = False
    for _ in range(SCALER_TRIES):
        if not stepped:
            model.optimize_parameters(1)
        model.stop_if_diverged()
        found = {k: p.grad for k, p in model.net_g.named_parameters() if p.grad is not None}
        if all(gradient.isfinite().all() for gradient in found.values()):
            break
        stepped = False
    return {name: gradient.float().cpu().numpy().copy() for name, gradient in found.items()}
