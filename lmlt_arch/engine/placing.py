"""Moves a network to the device that is to run it."""

import copy
import warnings

import torch
from torch import nn

from lmlt_arch.common.errors import first_line
from lmlt_arch.engine.devices import pick_device
from lmlt_arch.engine.fast_path import FastPath
from lmlt_arch.engine.geometry import geometry_of

APPLE_GPU = "mps"
_TEST_SIZE = (75, 141)  # several cells, and sides that no pooling window divides
_TOLERANCE = 0.1 / 255


def placed(network: nn.Module, name: str | torch.device) -> nn.Module:
    """Moves the network. Without CUDA, "auto" takes an Apple GPU if it gives the CPU's result."""
    device = pick_device(name)
    if name != "auto" or device.type != "cpu" or not torch.backends.mps.is_available():
        return network.to(device)
    try:
        moved = copy.deepcopy(network).to(APPLE_GPU)
        gap = _gap(network, moved)
        if gap <= _TOLERANCE:
            return moved
        cause = f"its result differs by {gap:.2g}"
    except (RuntimeError, TypeError) as error:  # an operator or a type that it lacks
        cause = first_line(error)
    warnings.warn(f"Using the CPU, not the Apple GPU: {cause}", stacklevel=1)
    return network


@torch.no_grad()
def _gap(on_cpu: nn.Module, on_gpu: nn.Module) -> float:
    shape = (1, geometry_of(on_cpu).channels, *_TEST_SIZE)
    image = 0.4 + 0.2 * torch.rand(shape, generator=torch.Generator().manual_seed(0))
    result = FastPath(on_gpu.eval(), "float32")(image.to(APPLE_GPU, copy=True)).cpu()
    return float((result - FastPath(on_cpu.eval(), "float32")(image)).abs().max())
