"""ESCANet's inference as Triton kernels. A block is `pool`, `sem` and `cem`.

Between the first two, PyTorch's operators work on the coarse grid, at 1/64 of the pixels. Buffers
are (images, height, width, channels): `stream` is the residual stream in float32, `mixed` is the
output of SEM's first convolution, and `projected` that of CEM's. DIM is a power of two.
"""

import triton
import triton.language as tl

from lmlt_arch.engine.gpu.tiles import (
    add_dot,
    dot,
    gelu,
    layer_norm,
    linear,
    matrix,
    split,
    standardised,
    vector,
)

# Triton would compile again for sizes that are 1 or a multiple of 16.
_for_any_size = triton.jit(do_not_specialize=["height", "width", "rows", "columns"])


@triton.jit
def _locate(height: tl.tensor, width: tl.tensor, PIXELS: tl.constexpr) -> tl.tuple:
    """This program's image, its pixels' numbers in it, and their rows in the buffers.

    Past the end of the image they repeat its last pixel, which is loaded and never stored.
    """
    area = height * width
    tiles = (area + PIXELS - 1) // PIXELS
    image = (tl.program_id(0) // tiles).to(tl.int64)
    wanted = tl.program_id(0) % tiles * PIXELS + tl.arange(0, PIXELS)[:, None]
    pixel = tl.minimum(wanted, area - 1)
    return image, pixel, image * area + pixel, wanted < area


@_for_any_size
def enter(
    stream: tl.tensor,
    mixed: tl.tensor,
    norm: tl.tuple,
    ccm: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    DIM: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Computes `mixed` for the first block. For the others, `cem` does."""
    _, _, row, real = _locate(height, width, PIXELS)
    places = row * DIM + tl.arange(0, DIM)[None, :]
    normed = layer_norm(tl.load(stream + places), norm, DIM)
    tl.store(mixed + places, linear(normed, ccm, DIM), real)


@_for_any_size
def pool(
    mixed: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """For one point of the coarse grid, max-pools the coarse branch and sums the fine one.

    Adaptive windows are at most 15 long and may overlap, so a sum stops where the next one starts.
    """
    point = tl.program_id(0).to(tl.int64)
    image = point // (rows * columns)
    i = point // columns % rows
    j = point % columns
    pixel = tl.arange(0, 256)[:, None]
    channel = tl.arange(0, DIM // 2)
    y = i * height // rows + pixel // 16
    x = j * width // columns + pixel % 16
    pooled = (y * rows < (i + 1) * height) & (x * columns < (j + 1) * width)
    summed = (y < (i + 1) * height // rows) & (x < (j + 1) * width // columns)
    source = mixed + ((image * height + y) * width + x) * DIM + channel[None, :]
    coarse = tl.load(source, pooled, 0.0).to(tl.float32)
    fine = tl.load(source + DIM // 2, summed, 0.0).to(tl.float32)
    target = point * (DIM // 2) + channel
    tl.store(maxima + target, tl.max(tl.where(pooled, coarse, float("-inf")), 0))
    tl.store(sums + target, tl.sum(fine, 0))


@_for_any_size
def sem(
    stream: tl.tensor,
    mixed: tl.tensor,
    projected: tl.tensor,
    context: tl.tensor,
    nearest: tl.tensor,
    context_mean: tl.tensor,
    fine_mean: tl.tensor,
    gates: tl.tensor,
    inner_norm: tl.tuple,
    last_pointwise: tl.tuple,
    cem_norm: tl.tuple,
    proj: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DIM: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Adds SEM to the stream, and computes `projected`.

    `context` is the coarse branch on its grid, and `nearest` has each pixel's point of that grid.
    """
    HALF: tl.constexpr = DIM // 2
    image, pixel, row, real = _locate(height, width, PIXELS)
    channel = tl.arange(0, DIM)[None, :]
    places = row * DIM + channel
    is_coarse = channel < HALF
    own = image * HALF + channel % HALF
    gate = tl.load(gates + own)
    key = tl.where(is_coarse, tl.load(context_mean + own), tl.load(fine_mean + own) * gate)

    point = image * rows * columns + tl.load(nearest + pixel)
    both = tl.load(mixed + places).to(tl.float32)
    joined = tl.where(is_coarse, tl.load(context + point * HALF + channel, is_coarse), both * gate)
    correlation = tl.sum(standardised(joined, DIM, 1e-12) * standardised(key, DIM, 1e-12), 1) / DIM
    joined *= tl.rsqrt(1 + tl.exp(correlation))[:, None]  # the root of 1 - sigmoid
    y = gelu(linear(layer_norm(joined, inner_norm, DIM), last_pointwise, DIM))

    x = tl.load(stream + places) + y * both
    tl.store(stream + places, x, real)
    tl.store(projected + places, linear(layer_norm(x, cem_norm, DIM), proj, DIM), real)


@_for_any_size
def cem(
    stream: tl.tensor,
    projected: tl.tensor,
    mixed: tl.tensor,
    depthwise: tl.tuple,
    expand: tl.tuple,
    reduce: tl.tuple,
    proj_out: tl.tuple,
    next_norm: tl.tuple,
    next_ccm: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Adds CEM to the stream, and computes `mixed` for the next block."""
    HALF: tl.constexpr = DIM // 2
    _, pixel, row, real = _locate(height, width, PIXELS)
    y = pixel // width
    x = pixel % width
    centres = projected + row * DIM + tl.arange(0, HALF)[None, :]
    q = tl.zeros((PIXELS, HALF), tl.float32) + vector(depthwise[1], HALF)
    for tap in tl.static_range(9):
        dy = tap // 3 - 1
        dx = tap % 3 - 1
        inside = (y + dy >= 0) & (y + dy < height) & (x + dx >= 0) & (x + dx < width)
        neighbours = tl.load(centres + (dy * width + dx) * DIM, inside, 0.0)
        q += neighbours * vector(depthwise[0] + tap * HALF, HALF)
    q = gelu(linear(linear(q, expand, HIDDEN), reduce, HALF))
    p = tl.load(centres + HALF).to(tl.float32)
    out = dot(split(q, proj_out[0]), matrix(proj_out[0], 0, DIM, HALF, DIM))
    out = add_dot(out, split(p, proj_out[0]), matrix(proj_out[0], HALF, DIM, HALF, DIM))

    places = row * DIM + tl.arange(0, DIM)[None, :]
    out += vector(proj_out[1], DIM) + tl.load(stream + places)
    tl.store(stream + places, out, real)
    tl.store(mixed + places, linear(layer_norm(out, next_norm, DIM), next_ccm, DIM), real)
