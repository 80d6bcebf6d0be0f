"""Estimates from two small inputs how much memory and work a network needs for a large one."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from lmlt_arch.engine.memory import LiveTensors, free_bytes

UNLIMITED = 2**60
_SIDES = (64, 128)
# A convolution's library makes copies that torch does not see, and other programs need memory too.
_SHARE_OF_FREE_MEMORY = 1 / 3


class Footprint(NamedTuple):
    fitting_pixels: int  # of one call, in the memory that is free
    layer_calls: int  # in one call, as `after_each_layer` counts them
    scale: int


def measure_footprint(
    network: nn.Module, forward: Callable[[Tensor], Tensor], like: Tensor
) -> Footprint:
    """`like` has the channels, type and device of the network's input."""
    peaks = []
    for side in _SIDES:
        sizes = [1]
        calls: list[None] = []
        image = like.new_empty(1, like.shape[1], side, side).uniform_()
        with after_each_layer(network, partial(calls.append, None)), LiveTensors(sizes.append):
            output = forward(image)
        peaks.append(max(sizes))
    small, large = (side**2 for side in _SIDES)
    # Attention over the whole image grows with the square of its pixels.
    growth = max(math.log(peaks[1] / peaks[0], large / small), 1)
    budget = min(max(free_bytes(like.device), 0), UNLIMITED) * _SHARE_OF_FREE_MEMORY
    fitting = large * (budget / peaks[1]) ** (1 / growth)
    return Footprint(int(fitting), len(calls), output.shape[-1] // side)


@contextmanager
def after_each_layer(network: nn.Module, action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` whenever a convolution or a linear layer of the network has run."""
    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                hooks.enter_context(module.register_forward_hook(lambda *_: action()))
        yield
