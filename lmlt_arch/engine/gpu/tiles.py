"""Triton functions on a tile of pixels by channels, which the inference kernels share.

Everything is float32, except the operands of matrix products. An operand is a tuple of *parts*.
In half precision it has one. In float32 it has two in float16: the rounded value, and what the
rounding lost. They hold 22 bits, and their three products run on the half-precision matrix units.
That suits what follows a norm. An operand that may pass 65,504 is one part in float32 instead,
which Triton splits into TF32 in the same way.

A layer is a weight and a bias, as `packing.py` lays them out. A matrix is a pointer for each part.
"""

import triton
import triton.language as tl


@triton.jit
def split(x: tl.tensor, like: tl.tuple) -> tl.tuple:
    """Makes an operand with as many parts as `like`, which is a tuple of pointers."""
    rounded = x.to(like[0].dtype.element_ty)
    return (rounded,) if len(like) == 1 else (rounded, (x - rounded).to(rounded.dtype))


@triton.jit
def add_dot(total: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tensor:
    if len(a) == 2:
        total = tl.dot(a[0], b[1], tl.dot(a[1], b[0], total))
    return tl.dot(a[0], b[0], total, input_precision="tf32x3")  # it applies only to float32


@triton.jit
def dot(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    return add_dot(tl.zeros((a[0].shape[0], b[0].shape[1]), tl.float32), a, b)


@triton.jit
def vector(pointer: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + tl.arange(0, WIDTH))[None, :]


@triton.jit
def matrix(
    weight: tl.tuple, start: tl.tensor, ROW: tl.constexpr, INPUTS: tl.constexpr, N: tl.constexpr
) -> tl.tuple:
    """Loads INPUTS by N outputs from `start` on, of a weight with ROW values for each output."""
    offsets = start + tl.arange(0, INPUTS)[:, None] + tl.arange(0, N) * ROW
    first = tl.load(weight[0] + offsets)
    return (first,) if len(weight) == 1 else (first, tl.load(weight[1] + offsets))


@triton.jit
def linear(x: tl.tensor, layer: tl.tuple, N: tl.constexpr) -> tl.tensor:
    weight = matrix(layer[0], 0, x.shape[1], x.shape[1], N)
    return dot(split(x, layer[0]), weight) + vector(layer[1], N)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """Uses Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erf and needs no branch."""
    t = 1 / (1 + 0.3275911 * 0.7071067811865476 * tl.abs(x))
    series = (((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t
    tail = (series + 0.254829592) * t * tl.exp2(x * x * -0.7213475204444817)
    return tl.maximum(x, 0.0) - 0.5 * tl.abs(x) * tail


@triton.jit
def standardised(x: tl.tensor, DIM: tl.constexpr, eps: tl.constexpr) -> tl.tensor:
    """Gives each pixel a mean of 0 and a variance of 1. Channels past DIM are and stay zero."""
    real = tl.arange(0, x.shape[1])[None, :] < DIM
    centred = tl.where(real, x - tl.sum(x, 1)[:, None] / DIM, 0.0)
    return centred * tl.rsqrt(tl.sum(centred * centred, 1) / DIM + eps)[:, None]


@triton.jit
def layer_norm(x: tl.tensor, layer: tl.tuple, DIM: tl.constexpr) -> tl.tensor:
    return standardised(x, DIM, 1e-6) * vector(layer[0], x.shape[1]) + vector(layer[1], x.shape[1])
