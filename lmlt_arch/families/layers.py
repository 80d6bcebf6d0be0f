"""The layers, in float64, through which a family describes itself to the fused kernel."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

Array = NDArray[Any]


class Dense(NamedTuple):
    weight: Array  # (outputs, inputs)
    bias: Array
    reducible: bool = False  # bfloat16 may round its operands


class Convolution(NamedTuple):
    weight: Array  # (outputs, inputs x 3 x 3)
    bias: Array


class Depthwise(NamedTuple):
    weight: Array  # (channels, 3 x 3)
    bias: Array


class Norm(NamedTuple):
    weight: Array
    bias: Array


Layer = Dense | Convolution | Depthwise | Norm | Array  # an array is handed over as it is


def read(layer: nn.Module) -> tuple[Array, Array]:
    """Returns copies of the weight, with a row for each output, and of the bias."""
    weight, bias = (
        getattr(layer, name).detach().numpy().astype(np.float64) for name in ("weight", "bias")
    )
    return weight.reshape(len(weight), -1), bias
