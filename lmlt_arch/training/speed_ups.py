"""Settles `train.compile` and `train.kernel`, and checks their gradients in the dry run.

Where a check fails, `auto` falls back to eager PyTorch and an explicit setting is refused.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from basicsr.utils.registry import ARCH_REGISTRY
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from lmlt_arch.common.errors import UserError, root_cause
from lmlt_arch.config.components import look_up
from lmlt_arch.engine.devices import in_eval_mode, is_out_of_gpu_or_host_memory, without_tf32
from lmlt_arch.engine.gradients import LAYER_TOLERANCE, Gradients, gradient_error, kernel_error
from lmlt_arch.engine.replacements import set_classes, with_classes
from lmlt_arch.engine.structure import replaced_class
from lmlt_arch.engine.training import CompiledLosses
from lmlt_arch.families import family_of_class
from lmlt_arch.models import has_plain_step
from lmlt_arch.models.sr_model import Losses, SRModel, forward_losses
from lmlt_arch.training.job import highest
from lmlt_arch.training.plan import Plan

LONG_RUN = 20_000  # iterations, which repay the minutes of a first compilation
TOLERANCE, NOISE_FACTOR = 0.02, 3  # compiled gradients may be off by the larger of the two
PATCHES_AT_ONCE = 8  # in the eager passes, which need more memory than the compiled one
GRAPH_CALLS = 3  # a CUDA graph is warmed up, recorded, and then replayed


def worth_compiling(plan: Plan) -> bool:
    """Whether `train.compile: auto` compiles. It does so for long runs of our networks on CUDA."""
    options = plan.options
    return (
        (plan.num_gpu == 1 or (plan.num_gpu > 0 and plan.is_distributed))
        and options.train.total_iter >= LONG_RUN
        and has_plain_step(options.model_type)
        and bool(family_of_class(look_up(ARCH_REGISTRY, options.network_g.type, "network_g")))
    )


class SpeedUps:
    """Sets the two keys in the plan's options to what the real run is to use."""

    def __init__(self, plan: Plan) -> None:
        self.notes, self.train = plan.notes, plan.options.train
        self.is_auto = {key: getattr(self.train, key) == "auto" for key in ("compile", "kernel")}
        if self.is_auto["compile"]:
            self.train.compile = worth_compiling(plan)

    def check(self, model: SRModel) -> None:
        """Checks the kernel now, and the compiled step once the model calls it."""
        if not self._passes("kernel", "torch", partial(_kernel_fault, model)):
            set_classes(_without_kernels(model))
        if isinstance(model.forward_losses, CompiledLosses):
            model.forward_losses = partial(self._first_call, model, model.forward_losses)

    def _first_call(
        self, model: SRModel, compiled: CompiledLosses, network: nn.Module, *arguments: Any
    ) -> Losses:
        fault = partial(_compiler_fault, model, compiled, arguments)
        model.forward_losses = compiled if self._passes("compile", False, fault) else forward_losses
        return model.forward_losses(network, *arguments)

    def _passes(self, key: str, fallback: object, find_fault: Callable[[], str | None]) -> bool:
        try:
            fault = find_fault()
        except Exception as error:  # compilers fail in many ways
            if is_out_of_gpu_or_host_memory(error):
                raise
            fault = f"it failed: {root_cause(error)}"
        if not highest(int(fault is not None)):  # all processes decide alike
            return True
        fault, value = fault or "it failed in another process", str(fallback).lower()
        if not self.is_auto[key]:
            raise UserError(f"train.{key} cannot be used, since {fault}. Set it to {value}.")
        setattr(self.train, key, fallback)
        self.notes.append(f"train.{key}: auto falls back to {value}, since {fault}.")
        return False


def _without_kernels(model: SRModel) -> dict[nn.Module, type[nn.Module]]:
    return {layer: replaced_class(layer) for layer in model.kernel_layers}


def _kernel_fault(model: SRModel) -> str | None:
    error, limit = kernel_error(model.kernel_layers, model.dtype), LAYER_TOLERANCE[model.dtype]
    return _mismatch(error, limit)


def _mismatch(error: float, limit: float) -> str | None:
    if error <= limit:
        return None
    return f"its gradients differ from eager PyTorch's by {error:.1%} (the limit is {limit:.1%})"


def _compiler_fault(
    model: SRModel, compiled: CompiledLosses, arguments: tuple[Any, ...]
) -> str | None:
    """`arguments` are those of `forward_losses` after the network, for the batch of the dry run."""
    network, (criteria, batch, dtype) = model.get_bare_model(model.net_g), arguments
    gradients = partial(_gradients, network, [criteria, batch])
    # The compiler draws other dropout masks.
    with in_eval_mode(network) if draws_at_random(network, batch.lq) else nullcontext():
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
    if any(isinstance(module, _BatchNorm) for module in network.modules()):
        return forward_losses(network, *arguments)

    def run(images: Tensor) -> Tensor:
        parts = images.split(PATCHES_AT_ONCE)
        return torch.cat([checkpoint(network, part, use_reentrant=False) for part in parts])

    return forward_losses(run, *arguments)


def _gradients(
    network: nn.Module, inputs: list[Any], losses_of: Callable[..., Losses], dtype: torch.dtype
) -> Gradients:
    """In float16, it takes the largest of a few loss scales that does not overflow."""
    weights = {name: p for name, p in network.named_parameters() if p.requires_grad}
    for scale in (2**16, 2**12, 2**8, 2**4, 1) if dtype == torch.float16 else (1,):
        loss = torch.stack(list(losses_of(network, *inputs, dtype).values())).sum()
        scaled = torch.autograd.grad(loss * scale, list(weights.values()), materialize_grads=True)
        found = {name: gradient / scale for name, gradient in zip(weights, scaled, strict=True)}
        if all(gradient.isfinite().all() for gradient in found.values()):
            break
    return found


@torch.no_grad()
def draws_at_random(network: nn.Module, images: Tensor) -> bool:
    """Whether its forward takes random numbers, as dropout does."""
    state = (
        partial(torch.cuda.get_rng_state, images.device) if images.is_cuda else torch.get_rng_state
    )
    before = state()
    network(images[:2])
    return not torch.equal(before, state())
