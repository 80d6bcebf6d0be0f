"""Measures a network's reach, the radius of its receptive field, by cutting a test image."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.engine.geometry import geometry_of

Forward = Callable[[Tensor], Tensor]

MAX_REACH = 256  # tiles that overlap by twice as much would save little memory
# Windows and strides tie a result to a grid, which a cut has to keep. The finest is tried first.
_PERIODS = (8, 64, 192)
_CUT_LENGTH = 576
# No cut is centred in it. At a shared centre, even a grid that stretches with the size would agree.
_WHOLE_LENGTH = 838
_THICKNESS = 32  # a thin test image is cheap, and each axis gets its own
_TOLERANCE = 0.01 / 255


class Reach(NamedTuple):
    pixels: int  # of the input. Further from a cut than this, the result is that of the whole image
    period: int  # of which the position of a cut must be a multiple


def grid_of(network: nn.Module) -> int:
    """Returns the least common multiple of the window sizes that the network declares."""
    windows = (getattr(module, "window_size", None) for module in network.modules())
    sizes = [size for size in windows if type(size) is int and size > 0]
    return math.lcm(geometry_of(network).multiple, *sizes)


def measure_reach(forward: Forward, grid: int, like: Tensor) -> Reach | None:
    """Returns None if a cut changes the whole result, or more than `MAX_REACH` pixels of it.

    `like` has the channels, type and device of the network's input.
    """
    periods = sorted({math.lcm(grid, period) for period in _PERIODS})
    periods = [period for period in periods if period <= _PERIODS[-1]]
    wide = _test_image(like)

    def transposed(image: Tensor) -> Tensor:
        return forward(image.mT.contiguous()).mT

    across = _along_the_width(forward, wide, periods)
    down = across and _along_the_width(transposed, wide, periods[periods.index(across.period) :])
    if not (across and down):
        return None
    return Reach(max(across.pixels, down.pixels), math.lcm(across.period, down.period))


def _test_image(like: Tensor) -> Tensor:
    """Its brightness and contrast rise from left to right, so that a cut changes any mean."""
    shape = (1, like.shape[1], _THICKNESS // 2, _WHOLE_LENGTH // 2)
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    texture = F.interpolate(noise, scale_factor=2, mode="bilinear")
    ramp = torch.linspace(0.1, 1, _WHOLE_LENGTH, device="cpu")
    return (ramp * (0.4 + 0.6 * texture)).to(like)


def _along_the_width(forward: Forward, image: Tensor, periods: list[int]) -> Reach | None:
    whole = forward(image.clone())  # a network may work on its input in place
    scale = whole.shape[-1] // image.shape[-1]
    tolerance = _TOLERANCE * max(float(whole.abs().max()), 1)
    for period in periods:
        length = _CUT_LENGTH // period * period
        cut = forward(image.narrow(3, period, length).clone())
        gaps = (cut - whole.narrow(3, period * scale, length * scale)).abs()
        is_equal = gaps.amax((0, 1, 2)).view(length, scale).amax(1) <= tolerance
        changed = (~is_equal).nonzero().flatten().tolist()
        pixels = max((min(column + 1, length - column) for column in changed), default=0)
        if pixels <= MAX_REACH:
            return Reach(pixels, period)
    return None
