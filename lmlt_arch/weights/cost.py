"""Counts a network's parameters, multiply-adds and activations as the papers do."""

import copy
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.backends import mha
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from lmlt_arch.engine.devices import device_of
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.families import family_of, family_of_class

_WITH_ACTIVATIONS = (F.conv1d, F.conv2d, F.conv_transpose1d, F.conv_transpose2d, F.linear)


def paper_input(scale: int) -> tuple[int, int]:
    """Returns the height and width of the input that gives a 1280x720 output."""
    return math.ceil(720 / scale), math.ceil(1280 / scale)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _attention_flops(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1])


@contextmanager
def counting() -> Iterator[FlopCounterMode]:
    """Counts FLOPs, including the fused attention that torch's own counter misses."""
    missed = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with ExitStack() as stack:
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        yield stack.enter_context(FlopCounterMode(display=False, custom_mapping=missed))


def multiply_adds(network: nn.Module, height: int, width: int) -> int:
    """Counts the multiply-adds of convolutions and matrix products, from shapes if it can."""
    # The meta device is quicker, but other networks keep tensors that would not move to it.
    device = "meta" if family_of_class(type(network)) else "cpu"
    shape = (1, geometry_of(network).channels, height, width)

    def count(mode: AbstractContextManager[Any]) -> int:
        copied = copy.deepcopy(network).to(device).eval().requires_grad_(False)
        family = family_of(copied)
        if family and type(copied).forward is family.network.forward:
            copied.training = True  # the papers crop before the last convolution, as training does
        with mode, counting() as counter:
            copied(torch.full(shape, 0.5, device=device))
        return counter.get_total_flops() // 2

    if device == "meta":
        return count(nullcontext())
    try:
        return count(torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True))
    except (AttributeError, RuntimeError):
        # The mode is private, and a mixture of experts needs real values.
        return count(nullcontext())


class _Activations(TorchFunctionMode):
    """NTIRE hooks the modules. This gives the same count, and also sees a bare `F.conv2d`."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _WITH_ACTIVATIONS:
            self.count += result.numel()
        return result


@torch.no_grad()
def activations(network: nn.Module) -> int:
    """Counts the outputs of all convolutions and linear layers, for NTIRE's input of 256x256."""
    device = device_of(network)
    with _Activations() as counter:
        network(torch.rand(1, geometry_of(network).channels, 256, 256, device=device))
    return counter.count
