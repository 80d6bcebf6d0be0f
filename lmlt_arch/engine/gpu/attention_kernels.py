"""One level of LMLT's attention in one launch each way: windows, qkv, softmax, LePE, projection.

A tile is one 8x8 window: 64 pixels by C channels, with zeros up to the width P that matrix
instructions take. Operands are rounded to DTYPE, and all sums are float32. Nothing is kept for the
way back but the input, since computing a window again costs less than reading its softmax.
"""

import triton
import triton.language as tl


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    # Three TF32 products give float32's digits on the matrix units.
    return tl.dot(a.to(DTYPE), b.to(DTYPE), input_precision="tf32x3")


@triton.jit
def _places(
    window: tl.tensor, down: tl.tensor, across: tl.tensor, strides: tl.tuple, P: tl.constexpr
) -> tl.tensor:
    """Returns the offsets of a window's tile in a tensor with these (N, C, H, W) strides."""
    window = window.to(tl.int64)
    pixel = tl.arange(0, 64)[:, None]
    image = window // (down * across)
    row = window // across % down
    column = window % across
    corner = image * strides[0] + row * 8 * strides[2] + column * 8 * strides[3]
    inside = pixel // 8 * strides[2] + pixel % 8 * strides[3]
    return corner + inside + tl.arange(0, P)[None, :].to(tl.int64) * strides[1]


@triton.jit
def _row(pointer: tl.tensor, step: tl.constexpr, C: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, P)[None, :]
    return tl.load(pointer + channel * step, channel < C, 0.0)


@triton.jit
def _matrix(pointer: tl.tensor, C: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """Loads a weight as (outputs, inputs), the way torch stores it."""
    output = tl.arange(0, P)[:, None]
    channel = tl.arange(0, P)[None, :]
    return tl.load(pointer + output * C + channel, (output < C) & (channel < C), 0.0)


@triton.jit
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    C: tl.constexpr,
    P: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    return _dot(x, tl.trans(_matrix(weight, C, P)), DTYPE) + _row(bias, 1, C, P)


@triton.jit
def _neighbours(tile: tl.tensor, tap: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Returns each pixel's neighbour under one tap of a 3x3 filter, or zero outside the window."""
    pixel = tl.arange(0, 64)[:, None]
    row = pixel // 8 + (tap // 3 - 1)
    column = pixel % 8 + (tap % 3 - 1)
    inside = (row >= 0) & (row < 8) & (column >= 0) & (column < 8)
    source = tl.broadcast_to(tl.where(inside, row * 8 + column, 0), (64, P))
    return tl.where(inside, tl.gather(tile, source, 0), 0.0)


@triton.jit
def _attend(
    x: tl.tensor,
    qkv_weight: tl.tensor,
    qkv_bias: tl.tensor,
    lepe_weight: tl.tensor,
    lepe_bias: tl.tensor,
    C: tl.constexpr,
    P: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    q = (_linear(x, qkv_weight, qkv_bias, C, P, DTYPE) * C**-0.5).to(DTYPE)
    k = _linear(x, qkv_weight + C * C, qkv_bias + C, C, P, DTYPE).to(DTYPE)
    v = _linear(x, qkv_weight + 2 * C * C, qkv_bias + 2 * C, C, P, DTYPE).to(DTYPE)
    scores = _dot(q, tl.trans(k), DTYPE)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights = weights * (1 / tl.sum(weights, 1))[:, None]
    mixed = _dot(weights, v, DTYPE) + _row(lepe_bias, 1, C, P)
    for tap in range(9):
        mixed += _neighbours(v, tap, P) * _row(lepe_weight + tap, 9, C, P)
    return q, k, v, weights, mixed


@triton.jit
def forward(
    input: tl.tensor,
    input_strides: tl.tuple,
    output: tl.tensor,
    output_strides: tl.tuple,
    qkv_weight: tl.tensor,
    qkv_bias: tl.tensor,
    lepe_weight: tl.tensor,
    lepe_bias: tl.tensor,
    proj_weight: tl.tensor,
    proj_bias: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    C: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Runs one program for each window. `down` and `across` count an image's windows."""
    DTYPE: tl.constexpr = output.dtype.element_ty
    window = tl.program_id(0)
    real = tl.arange(0, P)[None, :] < C
    x = tl.load(input + _places(window, down, across, input_strides, P), real, 0.0)
    _, _, _, _, mixed = _attend(x, qkv_weight, qkv_bias, lepe_weight, lepe_bias, C, P, DTYPE)
    result = _linear(mixed, proj_weight, proj_bias, C, P, DTYPE)
    tl.store(output + _places(window, down, across, output_strides, P), result.to(DTYPE), real)


@triton.jit
def _store_matrix(pointer: tl.tensor, tile: tl.tensor, C: tl.constexpr, P: tl.constexpr) -> None:
    output = tl.arange(0, P)[:, None]
    channel = tl.arange(0, P)[None, :]
    tl.store(pointer + output * C + channel, tile, (output < C) & (channel < C))


@triton.jit
def _store_sum(
    pointer: tl.tensor, tile: tl.tensor, step: tl.constexpr, C: tl.constexpr, P: tl.constexpr
) -> None:
    channel = tl.arange(0, P)
    tl.store(pointer + channel * step, tl.sum(tile.to(tl.float32), 0), channel < C)


@triton.jit
def _linear_backward(
    gradient: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    C: tl.constexpr,
    P: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Stores the gradients of the weight and the bias, and returns that of `x`."""
    _store_matrix(grad_weight, _dot(tl.trans(gradient), x, DTYPE), C, P)
    _store_sum(grad_bias, gradient, 1, C, P)
    return _dot(gradient, _matrix(weight, C, P), DTYPE)


@triton.jit
def backward(
    input: tl.tensor,
    input_strides: tl.tuple,
    gradient: tl.tensor,
    gradient_strides: tl.tuple,
    grad_input: tl.tensor,
    grad_input_strides: tl.tuple,
    grad_weights: tl.tensor,
    qkv_weight: tl.tensor,
    qkv_bias: tl.tensor,
    lepe_weight: tl.tensor,
    lepe_bias: tl.tensor,
    proj_weight: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    C: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Each window writes its own share of the six weights' gradients, one after another.

    Torch adds the shares up. Atomic sums would not repeat exactly, and sums that a program keeps
    over many windows do not fit its registers.
    """
    DTYPE: tl.constexpr = gradient.dtype.element_ty
    window = tl.program_id(0)
    real = tl.arange(0, P)[None, :] < C
    grad_qkv = grad_weights + window.to(tl.int64) * (4 * C + 14) * C
    grad_qkv_bias = grad_qkv + 3 * C * C
    grad_lepe = grad_qkv_bias + 3 * C
    grad_lepe_bias = grad_lepe + 9 * C
    grad_proj = grad_lepe_bias + C

    x = tl.load(input + _places(window, down, across, input_strides, P), real, 0.0).to(DTYPE)
    q, k, v, weights, mixed = _attend(x, qkv_weight, qkv_bias, lepe_weight, lepe_bias, C, P, DTYPE)
    grad_result = tl.load(gradient + _places(window, down, across, gradient_strides, P), real, 0.0)
    grad_mixed = _linear_backward(
        grad_result, mixed, proj_weight, grad_proj, grad_proj + C * C, C, P, DTYPE
    )

    _store_sum(grad_lepe_bias, grad_mixed, 1, C, P)
    grad_v = _dot(tl.trans(weights), grad_mixed, DTYPE)
    grad_softmax = _dot(grad_mixed, tl.trans(v), DTYPE)
    grad_scores = (weights * (grad_softmax - tl.sum(weights * grad_softmax, 1)[:, None])).to(DTYPE)
    grad_q = _dot(grad_scores, k, DTYPE) * C**-0.5
    grad_k = _dot(tl.trans(grad_scores), q, DTYPE)
    grad_x = _linear_backward(grad_q, x, qkv_weight, grad_qkv, grad_qkv_bias, C, P, DTYPE)
    grad_x += _linear_backward(
        grad_k, x, qkv_weight + C * C, grad_qkv + C * C, grad_qkv_bias + C, C, P, DTYPE
    )
    for tap in range(9):
        opposite = _neighbours(grad_mixed, 8 - tap, P)
        grad_v += opposite * _row(lepe_weight + tap, 9, C, P)
        _store_sum(grad_lepe + tap, opposite * v, 9, C, P)
    grad_x += _linear_backward(
        grad_v, x, qkv_weight + 2 * C * C, grad_qkv + 2 * C * C, grad_qkv_bias + 2 * C, C, P, DTYPE
    )

    target = grad_input + _places(window, down, across, grad_input_strides, P)
    tl.store(target, grad_x.to(grad_input.dtype.element_ty), real)
