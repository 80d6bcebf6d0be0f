"""Detects hooks, tracers and modes that need a network's operators to be called one by one.

Torch has no public way to ask. If it drops one of the private names below, every network counts as
observed and runs its own forward, which is slower and gives the same result.
"""

import pkgutil
from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor, nn

PRIVATE_NAMES = (
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_len_torch_dispatch_stack",
    "torch.autograd.forward_ad:_current_level",
    "torch.overrides:_get_current_function_mode_stack",
    "torch.utils._device:DeviceContext",
    "torch.nn.modules.module:_global_forward_hooks",
    "torch.nn.modules.module:_global_forward_pre_hooks",
)


def _first_missing_name() -> str | None:
    for name in PRIVATE_NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return name.replace(":", ".")
    return None


MISSING_NAME = _first_missing_name()


def operators_are_observed() -> bool:
    """Whether a tracer, a compiler, `vmap` or a mode such as `FlopCounterMode` may be active."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or MISSING_NAME:
        return True
    modes = torch.overrides._get_current_function_mode_stack()
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        # `torch.set_default_device` is a mode too, but touches only new tensors.
        or not all(isinstance(mode, torch.utils._device.DeviceContext) for mode in modes)
    )


def needs_gradients(x: Tensor, weights: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), (x, *weights)))


def is_hooked(module: nn.Module) -> bool:
    """Whether a forward hook may run when this module is called."""
    return bool(
        MISSING_NAME
        or module._forward_hooks
        or module._forward_pre_hooks
        or nn.modules.module._global_forward_hooks
        or nn.modules.module._global_forward_pre_hooks
    )
