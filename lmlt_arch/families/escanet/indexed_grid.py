"""ESCANet's coarse grid as indices. ONNX has no adaptive pooling, and resizes differently.

The indices are computed inside an exported graph, from tensors or from `Value`s. OpenVINO's
division is inexact for floats and for integers above 2^24, so only smaller integers are divided.
"""

from typing import TypeVar

import torch
from torch import Tensor

from lmlt_arch.archs.escanet_arch import POOLING, CoarseGrid
from lmlt_arch.families.onnx_graph import Value

T = TypeVar("T", Tensor, Value)

LONGEST_WINDOW = 2 * POOLING - 1


def windows(cells: T, size: T, count: T) -> T:
    """Returns the pixels that PyTorch pools into each of `count` cells, as (count, 15)."""
    whole, rest = _divmod(size, count)
    start = cells.reshape(-1, 1)
    end = start + 1
    first = start * whole + _div(start * rest, count)
    last = end * whole + _div(end * rest + count - 1, count) - 1
    # Repeating the last pixel of a short window leaves its maximum alone.
    return (first + torch.arange(LONGEST_WINDOW)).minimum(last)


def nearest_cells(pixels: T, size: T, count: T) -> T:
    """PyTorch multiplies by count / size in float32, and at some sizes the rounding decides."""
    # That quotient lies from 1/16 to 1/8, so long division to 27 binary places gives its 24 bits.
    quotient, rest = _divmod(count, size)
    for places in (7, 7, 7, 6):
        digits, rest = _divmod(rest * 2**places, size)
        quotient = quotient * 2**places + digits
    scale = (quotient + _div(rest * 2, size)).to(torch.float32) * 2.0**-27
    return (pixels.to(torch.float32) * scale).to(torch.int64).minimum(count - 1)


def _div(a: T, b: T) -> T:
    return a / b if isinstance(a, Value) else torch.div(a, b, rounding_mode="trunc")


def _divmod(a: T, b: T) -> tuple[T, T]:
    quotient = _div(a, b)
    return quotient, a - quotient * b


class IndexedGrid(CoarseGrid):
    """For torch's exporter. A size is read off a tensor, so that the trace holds for any size."""

    def pool(self, x: Tensor) -> Tensor:
        for axis in (2, 3):
            pixels = torch.arange(x.shape[axis])
            cells = torch.arange(torch.sym_max(x.shape[axis] // POOLING, 1))
            index = windows(cells, pixels.max() + 1, cells.max() + 1)
            x = x.index_select(axis, index.flatten()).unflatten(axis, index.shape).amax(axis + 1)
        return x

    def resize(self, coarse: Tensor, like: Tensor) -> Tensor:
        for axis in (2, 3):
            pixels = torch.arange(like.shape[axis])
            cells = torch.arange(coarse.shape[axis])
            index = nearest_cells(pixels, pixels.max() + 1, cells.max() + 1)
            coarse = coarse.index_select(axis, index)
        return coarse
