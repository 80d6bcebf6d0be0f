"""Detects hooks, tracers and modes that need a network's operators to be called one by one."""

from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext


def operators_are_observed() -> bool:
    """Whether a tracer, a compiler, `vmap` or a mode such as `FlopCounterMode` is active."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        # `torch.set_default_device` is a mode too, but touches only new tensors.
        or not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())
    )


def needs_gradients(x: Tensor, weights: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), (x, *weights)))


def is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
    )
