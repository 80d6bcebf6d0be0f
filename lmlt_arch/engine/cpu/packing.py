"""Packs layers into the one flat array that the fused kernel reads.

Each case here mirrors a constructor in kernel/*.h: the two must agree on the order.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike

from lmlt_arch.families.layers import Array, Convolution, Dense, Depthwise, Layer, Norm

PANEL = 12
MAX_PAIRED = 256
WINOGRAD_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)


def pack(layers: Iterable[Layer], bfloat16: bool = False) -> Array:
    parts = (part for layer in layers for part in _parts(layer, bfloat16))
    return np.concatenate([np.asarray(part, np.float32).ravel() for part in parts])


def _parts(layer: Layer, bfloat16: bool) -> tuple[ArrayLike, ...]:
    match layer:
        case Dense(weight, bias, reducible):
            outputs, inputs = weight.shape
            paired = bfloat16 and reducible and inputs % 2 == 0 and inputs <= MAX_PAIRED
            if paired:
                rounded = torch.from_numpy(weight).bfloat16().contiguous()
                weight = rounded.view(torch.float32).numpy()
            return (outputs, inputs, paired), bias, _panels(weight)
        case Convolution(weight, bias):
            taps = weight.reshape(len(weight), -1, 9)
            transformed = taps_to_points() @ taps.transpose(0, 2, 1)
            return taps.shape[:2], bias, _panels(transformed.astype(np.float32))
        case Depthwise(weight, bias):
            return len(weight), np.column_stack([weight, bias])
        case Norm(weight, bias):
            return len(weight), weight, bias
    return (layer,)


def _panels(matrix: Array) -> Array:
    """Reshapes (outputs, ...) to (panels, ..., PANEL), with zeros as padding."""
    padding = np.zeros((-len(matrix) % PANEL, *matrix.shape[1:]), matrix.dtype)
    padded = np.concatenate([matrix, padding])
    return np.moveaxis(padded.reshape(-1, PANEL, *matrix.shape[1:]), 1, -1)


def taps_to_points() -> Array:
    """Returns the (36, 9) matrix that takes a 3x3 kernel to its values at Winograd's points."""
    at_points = [
        np.array([1, p, p * p]) / math.prod(p - other for other in WINOGRAD_POINTS if other != p)
        for p in WINOGRAD_POINTS
    ]
    side = np.array([*at_points, [0, 0, 1]])
    return np.kron(side, side)
