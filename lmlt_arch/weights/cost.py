"""A network's size and arithmetic, counted as the papers count them."""

import copy
import math

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from lmlt_arch.engine.geometry import geometry_of


def paper_input(scale: int) -> tuple[int, int]:
    """The height and width that give a 1280x720 output."""
    return math.ceil(720 / scale), math.ceil(1280 / scale)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def multiply_adds(network: nn.Module, height: int, width: int) -> int:
    """Of convolutions and matrix products, for one image. Only shapes are computed."""
    network = copy.deepcopy(network).cpu().eval().requires_grad_(False)
    with FakeTensorMode(allow_non_fake_inputs=True), FlopCounterMode(display=False) as counter:
        network(torch.empty(1, geometry_of(network).channels, height, width))
    return counter.get_total_flops() // 2
