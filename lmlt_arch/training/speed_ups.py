"""Settles `train.precision`, `train.kernel` and `train.compile`, by trying them in the dry run.

Where a check fails, `auto` falls back to eager PyTorch in float32. An explicit setting is refused.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from basicsr.utils.registry import ARCH_REGISTRY
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmlt_arch.common.errors import UserError, root_cause
from lmlt_arch.common.memory import is_out_of_gpu_or_host_memory
from lmlt_arch.config.components import look_up
from lmlt_arch.engine.devices import is_finite, without_tf32
from lmlt_arch.engine.gpu.attention import TritonAttention
from lmlt_arch.engine.gradients import LAYER_TOLERANCE, Gradients, gradient_error, kernel_error
from lmlt_arch.engine.half_precision import training_precision
from lmlt_arch.engine.kernel_race import race_kernels
from lmlt_arch.engine.replacements import set_classes, with_classes
from lmlt_arch.engine.structure import replaced_class
from lmlt_arch.engine.training import CompiledLosses, batch_norms
from lmlt_arch.families import family_of_class
from lmlt_arch.models import has_plain_step
from lmlt_arch.models.sr_model import Losses, SRModel, forward_losses
from lmlt_arch.training.eager_passes import gradients_of, local_eager_step, without_dropout
from lmlt_arch.training.job import highest, lowest
from lmlt_arch.training.plan import Plan

LONG_RUN = 20_000  # iterations, which repay the minutes of a first compilation
# Compiled gradients may be off by the tolerance, or by this many times the noise if that is more.
TOLERANCE = 0.02
NOISE_FACTOR = 3
EAGER_PARTS = 8  # of a micro-batch, in the eager passes that the compiled one is compared with
GRAPH_CALLS = 3  # a CUDA graph is warmed up, recorded, and then replayed
_WHY_PRECISION = {  # in the order of the GPUs that take them, from the oldest
    "float32": "it finds no faster one on this device",
    "float16": "this GPU has no bfloat16",
    "bfloat16": "this GPU has it",
}


def worth_compiling(plan: Plan) -> bool:
    """Whether `train.compile: auto` compiles. It does so for long runs of our networks on CUDA."""
    options = plan.options
    return (
        (plan.num_gpu == 1 or (plan.num_gpu > 0 and plan.is_distributed))
        and options.train.total_iter >= LONG_RUN
        and has_plain_step(options.model_type)
        and bool(family_of_class(look_up(ARCH_REGISTRY, options.network_g.type, "network_g")))
    )


class PrecisionChanged(Exception):
    """The model has to be built again."""


class SpeedUps:
    """Sets the three keys in the plan's options to what the real run is to use."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.train = plan.options.train
        keys = ("precision", "compile", "kernel")
        self.is_auto = {key: getattr(self.train, key) == "auto" for key in keys}
        if self.is_auto["compile"]:
            self.train.compile = worth_compiling(plan)
        if self.is_auto["precision"]:
            # A job on several kinds of GPU takes the precision that suits the oldest.
            precision = lowest(training_precision(plan.device), key=list(_WHY_PRECISION).index)
            self.train.precision = precision
            plan.choices.append(
                f"train.precision: auto takes {precision}, since {_WHY_PRECISION[precision]}."
            )

    def check_kernel(self, model: SRModel) -> None:
        if not self._passes("kernel", "torch", partial(_kernel_fault, model)):
            _drop_kernels(model)

    def check_precision(self, model: SRModel) -> None:
        is_our_choice = self.is_auto["precision"] and model.dtype != torch.float32
        fault = partial(_precision_fault, model)
        if is_our_choice and not self._passes("precision", "float32", fault):
            raise PrecisionChanged

    def drops_slower_kernel(self, model: SRModel) -> bool:
        """Times the Triton kernel, and returns whether PyTorch's layers have taken its place.

        The CPU kernel is not timed, since a run there has to repeat bit for bit.
        """
        if not (self.is_auto["kernel"] and TritonAttention in model.kernel_layers.values()):
            return False
        ours, theirs = map(highest, self._race(model))
        winner = "the Triton kernel" if ours < theirs else "PyTorch's layers"
        self.plan.choices.append(
            f"train.kernel: auto takes {winner}. One block's attention takes {ours * 1e3:,.2f} ms "
            f"with the kernel, and {theirs * 1e3:,.2f} ms without."
        )
        if ours < theirs:
            return False
        self.train.kernel = "torch"
        _drop_kernels(model)
        return True

    def _race(self, model: SRModel) -> list[float]:
        images = model.lq[: self.plan.micro_batch_size(model.current_iter)]
        images = images.chunk(self.plan.devices // self.plan.world_size)[0]  # those of one GPU
        network = model.get_bare_model(model.net_g)
        race = partial(race_kernels, network, model.kernel_layers, images, model.dtype)
        if self.train.compile is True:
            with suppress(Exception):  # the check of the compiled step reports a failing compiler
                return race(compiled=True)
        return race(compiled=False)

    def watch_compiled_step(self, model: SRModel) -> None:
        """Has the next step checked, if it is compiled, for each shape of its micro-batches."""
        model.set_up_forward()  # the micro-batches decide on CUDA graphs
        if isinstance(model.forward_losses, CompiledLosses):
            model.forward_losses = partial(self._checked_call, model, model.forward_losses, set())

    def _checked_call(
        self,
        model: SRModel,
        compiled: CompiledLosses,
        checked: set[torch.Size],
        network: nn.Module,
        *arguments: Any,
    ) -> Losses:
        _, batch, _ = arguments
        if batch.lq.shape not in checked:
            checked.add(batch.lq.shape)
            fault = partial(_compiler_fault, model, compiled, arguments)
            if not self._passes("compile", False, fault):
                if compiled.cuda_graphs:
                    torch.compiler.reset()  # frees their memory for the eager step
                model.forward_losses = forward_losses
                return forward_losses(network, *arguments)
        return compiled(network, *arguments)

    def _passes(self, key: str, fallback: object, find_fault: Callable[[], str | None]) -> bool:
        try:
            fault = find_fault()
        except Exception as error:  # compilers fail in many ways
            if is_out_of_gpu_or_host_memory(error) and not self.is_auto[key]:
                raise
            fault = f"it failed: {root_cause(error)}"
        if not highest(fault is not None):  # all processes decide alike
            return True
        fault = fault or "it failed in another process"
        value = str(fallback).lower()
        if not self.is_auto[key]:
            raise UserError(f"train.{key} cannot be used, since {fault}. Set it to {value}.")
        setattr(self.train, key, fallback)
        self.plan.notes.append(f"train.{key}: auto falls back to {value}, since {fault}.")
        return False


def _precision_fault(model: SRModel) -> str | None:
    """Looks at the gradients too, since the loss scaler would silently skip every update."""
    with local_eager_step(model):
        losses = model.backward_micro_batch(next(model.micro_batches()))
        if all(map(is_finite, [*losses.values(), *gradients_of(model).values()])):
            return None
    precision = model.run_config.options.train.precision
    return f"the losses or gradients are not finite in {precision}"


def _drop_kernels(model: SRModel) -> None:
    set_classes(_without_kernels(model))
    model.kernel_layers = {}


def _without_kernels(model: SRModel) -> dict[nn.Module, type[nn.Module]]:
    return {layer: replaced_class(layer) for layer in model.kernel_layers}


def _kernel_fault(model: SRModel) -> str | None:
    error = kernel_error(model.kernel_layers, model.dtype)
    limit = LAYER_TOLERANCE[model.dtype]
    return _mismatch(error, limit)


def _mismatch(error: float, limit: float) -> str | None:
    if error <= limit:
        return None
    return f"its gradients differ from eager PyTorch's by {error:.1%} (the limit is {limit:.1%})"


def _compiler_fault(
    model: SRModel, compiled: CompiledLosses, arguments: tuple[Any, ...]
) -> str | None:
    """`arguments` are those of `forward_losses` after the network, for the batch of the dry run."""
    network = model.get_bare_model(model.net_g)
    criteria, batch, dtype = arguments
    gradients = partial(_gradients, network, [criteria, batch])
    with without_dropout(network, batch.lq):  # the compiler draws other masks
        with with_classes(_without_kernels(model)):
            with without_tf32():
                exact = gradients(_in_parts, torch.float32)
            # What rounding alone does, in this precision and with these weights.
            noise = gradient_error(gradients(_in_parts, dtype), exact)
        for _ in range(GRAPH_CALLS if compiled.cuda_graphs else 1):
            found = gradients(compiled, dtype)
    return _mismatch(gradient_error(found, exact), max(TOLERANCE, NOISE_FACTOR * noise))


def _in_parts(network: nn.Module, *arguments: Any) -> Losses:
    """Does what `forward_losses` does, but keeps the activations of a few patches at a time."""
    if batch_norms(network):
        return forward_losses(network, *arguments)

    def run(images: Tensor) -> Tensor:
        parts = images.split(max(len(images) // EAGER_PARTS, 2))
        return torch.cat([checkpoint(network, part, use_reentrant=False) for part in parts])

    return forward_losses(run, *arguments)


def _gradients(
    network: nn.Module, inputs: list[Any], losses_of: Callable[..., Losses], dtype: torch.dtype
) -> Gradients:
    """In float16, it takes the largest of a few loss scales that does not overflow."""
    weights = {name: p for name, p in network.named_parameters() if p.requires_grad}
    loss_scales = [2**16, 2**12, 2**8, 2**4, 1] if dtype == torch.float16 else [1]
    for scale in loss_scales:
        loss = torch.stack(list(losses_of(network, *inputs, dtype).values())).sum()
        scaled = torch.autograd.grad(loss * scale, list(weights.values()), materialize_grads=True)
        found = {name: gradient / scale for name, gradient in zip(weights, scaled, strict=True)}
        if all(gradient.isfinite().all() for gradient in found.values()):
            break
    return found
