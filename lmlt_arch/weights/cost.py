"""Counts a network's parameters, multiply-adds and activations as the papers do."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.backends import mha
from torch.utils.flop_counter import FlopCounterMode

from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.families import family_of, family_of_class

_WITH_ACTIVATIONS = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.Linear)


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
    """Counts the multiply-adds of convolutions and matrix products, from shapes alone."""
    # The meta device is quicker, but other networks keep tensors that would not move to it.
    device = "meta" if family_of_class(type(network)) else "cpu"
    network = copy.deepcopy(network).to(device).eval().requires_grad_(False)
    if (family := family_of(network)) and type(network).forward is family.network.forward:
        network.training = True  # the papers crop before the last convolution, as training does
    shape = (1, geometry_of(network).channels, height, width)
    faked = FakeTensorMode(allow_non_fake_inputs=True) if device == "cpu" else nullcontext()
    with faked, counting() as counter:
        network(torch.empty(shape, device=device))
    return counter.get_total_flops() // 2


@torch.no_grad()
def activations(network: nn.Module) -> int:
    """Counts as NTIRE does: the outputs of convolutions and linear layers, for a 256x256 input."""
    sizes: list[int] = []
    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, _WITH_ACTIVATIONS):
                hook = module.register_forward_hook(lambda _, __, out: sizes.append(out.numel()))
                hooks.enter_context(hook)
        device = next(network.parameters(), torch.empty(0)).device
        network(torch.rand(1, geometry_of(network).channels, 256, 256, device=device))
    return sum(sizes)
