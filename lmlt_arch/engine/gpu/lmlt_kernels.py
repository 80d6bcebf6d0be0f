"""LMLT's inference as Triton kernels. A block is `attend_level` three times, `merge` and `ccm`.

They work on a strip: whole rows of 64x64 cells, of one or more images. Its buffers are:

- `stream`, the residual stream in float32, as (pixels, STRIDE). The pixels of a cell are in
  Z-order, so any window is 64 consecutive rows, and the parent of row r, one level down, is r // 4.
- `levels`, for levels 1 to 3, as (pixels / 4^level, HEAD) in the same order. Each holds its pooled
  input, which `attend_level` replaces with its output.
- `frame`, the operand of a 3x3 convolution. Each part is (images, 1 + height + 1, width, STRIDE),
  in ordinary order, and its first and last rows come from the neighbouring strips.

DIM counts the channels, STRIDE rounds that up to whole 16-byte loads, and WIDE to the power of two
that a tile needs. HEAD is that power for one level's channels. All padding holds zeros.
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
    vector,
)

# `top` is the strip's first row in the image, and `down` counts its rows of cells. Triton would
# compile again for sizes that are 1 or a multiple of 16.
_for_any_size = triton.jit(do_not_specialize=["height", "width", "top", "down", "has_below"])


@triton.jit
def _even_bits(z: tl.tensor) -> tl.tensor:
    """The column of a position in Z-order, up to 4,095. Its row is that of `z >> 1`."""
    z = z & 0x555
    z = (z | z >> 1) & 0x333
    z = (z | z >> 2) & 0xF0F
    return (z | z >> 4) & 0x3F


@triton.jit
def _whole_cells(size: tl.tensor) -> tl.tensor:
    return (size + 63) // 64 * 64


@triton.jit
def _rows(PIXELS: tl.constexpr) -> tl.tensor:
    """This program's rows in a buffer in Z-order, as a column."""
    return tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]


@triton.jit
def _locate(width: tl.tensor, down: tl.tensor, PIXELS: tl.constexpr) -> tl.tuple:
    """This program's image, and its pixels' rows and columns in the strip and places in `frame`."""
    TILES: tl.constexpr = 4096 // PIXELS
    cell = tl.program_id(0) // TILES
    across = (width + 63) // 64
    z = tl.program_id(0) % TILES * PIXELS + tl.arange(0, PIXELS)[:, None]
    image = (cell // (down * across)).to(tl.int64)
    y = cell // across % down * 64 + _even_bits(z >> 1)
    x = cell % across * 64 + _even_bits(z)
    return image, y, x, (image * (down * 64 + 2) + 1 + y) * (across * 64) + x


@triton.jit
def _load(buffer: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, N)[None, :]
    return tl.load(buffer + rows * STRIDE + channel, channel < STRIDE, 0.0)


@triton.jit
def _store(buffer: tl.tensor, rows: tl.tensor, tile: tl.tensor, STRIDE: tl.constexpr) -> None:
    channel = tl.arange(0, tile.shape[1])[None, :]
    tl.store(buffer + rows * STRIDE + channel, tile, channel < STRIDE)


@triton.jit
def _load_parts(frame: tl.tuple, offsets: tl.tensor, mask: tl.tensor) -> tl.tuple:
    first = tl.load(frame[0] + offsets, mask, 0.0)
    return (first,) if len(frame) == 1 else (first, tl.load(frame[1] + offsets, mask, 0.0))


@triton.jit
def _store_parts(frame: tl.tuple, rows: tl.tensor, tile: tl.tensor, STRIDE: tl.constexpr) -> None:
    parts = split(tile, frame)
    for part in tl.static_range(len(frame)):
        _store(frame[part], rows, parts[part], STRIDE)


@triton.jit
def _pool(normed: tl.tensor, levels: tl.tuple, DIM: tl.constexpr, HEAD: tl.constexpr) -> None:
    """Stores the max-pooled input of levels 1 to 3."""
    for level in tl.static_range(1, 4):
        normed = tl.max(tl.reshape(normed, (normed.shape[0] // 4, 4, normed.shape[1])), 1)
        channel = tl.arange(0, normed.shape[1])[None, :] - level * (DIM // 4)
        target = levels[level - 1] + _rows(normed.shape[0]) * HEAD + channel
        tl.store(target, normed, (channel >= 0) & (channel < DIM // 4))


@triton.jit
def _mirrored(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    return size - 1 - tl.abs(position % tl.maximum(2 * size - 2, 1) - (size - 1))


@_for_any_size
def embed(
    images: tl.tensor,
    stream: tl.tensor,
    levels: tl.tuple,
    frame: tl.tuple,
    to_feat: tl.tuple,
    norm1: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    top: tl.tensor,
    down: tl.tensor,
    COLOURS: tl.constexpr,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDE: tl.constexpr,
    HEAD: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """Computes the shallow features of one window, from the image mirrored out to whole cells.

    They start the stream. The LAST time, their sum with the stream goes to `frame`: computing them
    twice costs less than keeping them.
    """
    image, y, x, place = _locate(width, down, 64)
    k = tl.arange(0, 32)[None, :]
    y = top + y + k % 9 // 3 - 1
    x = x + k % 3 - 1
    inside = (y >= 0) & (y < _whole_cells(height)) & (x >= 0) & (x < _whole_cells(width))
    source = ((image * COLOURS + k // 9) * height + _mirrored(y, height)) * width
    patches = tl.load(images + source + _mirrored(x, width), inside & (k < 9 * COLOURS), 0.0)
    shallow = linear(patches, to_feat, WIDE)
    if LAST:
        _store_parts(frame, place, shallow + _load(stream, _rows(64), STRIDE, WIDE), STRIDE)
    else:
        _store(stream, _rows(64), shallow, STRIDE)
        _pool(layer_norm(shallow, norm1, DIM), levels, DIM, HEAD)


@triton.jit
def _shifted(tile: tl.tensor, step: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """Each pixel's neighbour `step` across (AXIS 0) or down (AXIS 1), or zero past the window."""
    z = tl.arange(0, 64)[:, None]
    moved = _even_bits(z >> AXIS) + step
    bits = (moved & 1) | (moved & 2) << 1 | (moved & 4) << 2
    source = tl.broadcast_to(z & (0x2A >> AXIS) | bits << AXIS, tile.shape)
    return tl.where((moved >= 0) & (moved < 8), tl.gather(tile, source, 0), 0.0)


@triton.jit
def _attend(x: tl.tensor, layers: tl.tuple, DIM: tl.constexpr, HEAD: tl.constexpr) -> tl.tensor:
    """Window attention. `layers` are q, k, v, LePE and the projection."""
    like = layers[0][0]
    q = linear(x, layers[0], HEAD) * (DIM // 4) ** -0.5
    k = linear(x, layers[1], HEAD)
    v = linear(x, layers[2], HEAD)
    scores = dot(split(q, like), split(tl.trans(k), like))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    mixed = dot(split(weights, like), split(v, like)) * (1 / tl.sum(weights, 1))[:, None]

    # LePE in four shifts, not eight: first across, and then each filtered row up or down.
    left = _shifted(v, -1, 0)
    right = _shifted(v, 1, 0)
    for row in tl.static_range(3):
        taps = layers[3][0] + 3 * row * HEAD
        filtered = left * vector(taps, HEAD) + v * vector(taps + HEAD, HEAD)
        filtered += right * vector(taps + 2 * HEAD, HEAD)
        mixed += filtered if row == 1 else _shifted(filtered, row - 1, 1)
    return linear(mixed + vector(layers[3][1], HEAD), layers[4], HEAD)


@_for_any_size
def attend_level(
    level: tl.tensor,
    below: tl.tensor,
    has_below: tl.tensor,
    attention: tl.tuple,
    DIM: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    """Replaces one window of a pooled level with its attention, after adding the level below."""
    rows = _rows(64)
    channel = tl.arange(0, HEAD)[None, :]
    x = tl.load(level + rows * HEAD + channel, channel < DIM // 4, 0.0)
    x += tl.load(below + rows // 4 * HEAD + channel, has_below != 0, 0.0)
    _store(level, rows, _attend(x, attention, DIM, HEAD), HEAD)


@_for_any_size
def merge(
    stream: tl.tensor,
    levels: tl.tuple,
    frame: tl.tuple,
    norm1: tl.tuple,
    attention: tl.tuple,
    aggr: tl.tuple,
    norm2: tl.tuple,
    width: tl.tensor,
    down: tl.tensor,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDE: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    """Finishes LHSB on one window: level 0, `aggr`, GELU, the product, the residual and `norm2`."""
    rows = _rows(64)
    x = _load(stream, rows, STRIDE, WIDE)
    mean = tl.sum(x, 1)[:, None] / DIM
    centred = tl.where(tl.arange(0, WIDE)[None, :] < DIM, x - mean, 0.0)
    spread = tl.rsqrt(tl.sum(centred * centred, 1) / DIM + 1e-6)[:, None]

    # A tile cannot be sliced, so level 0 loads its own. Zero weights drop the channels past it.
    finest = (_load(stream, rows, STRIDE, HEAD) - mean) * spread * vector(norm1[0], HEAD)
    finest += vector(norm1[1], HEAD) + _load(levels[0], rows // 4, HEAD, HEAD)
    finest = split(_attend(finest, attention, DIM, HEAD), frame)

    for first in range(0, STRIDE, 32):  # all channels at once would not fit the registers
        merged = dot(finest, matrix(aggr[0], first * 4 * HEAD, 4 * HEAD, HEAD, 32))
        for level in tl.static_range(1, 4):
            upsampled = split(_load(levels[level - 1], rows >> 2 * level, HEAD, HEAD), frame)
            weight = matrix(aggr[0], (first * 4 + level) * HEAD, 4 * HEAD, HEAD, 32)
            merged = add_dot(merged, upsampled, weight)
        channel = first + tl.arange(0, 32)[None, :]
        part = tl.load(stream + rows * STRIDE + channel, channel < STRIDE, 0.0)
        gain = vector(norm1[0] + first, 32)
        shift = vector(norm1[1] + first, 32)
        normed = (part - mean) * spread * gain + shift
        part += gelu(merged + vector(aggr[1] + first, 32)) * normed
        tl.store(stream + rows * STRIDE + channel, part, channel < STRIDE)

    tl.debug_barrier()  # other threads wrote what this one reads next
    _, _, _, place = _locate(width, down, 64)
    _store_parts(frame, place, layer_norm(_load(stream, rows, STRIDE, WIDE), norm2, DIM), STRIDE)


@triton.jit
def _convolve(
    frame: tl.tuple,
    place: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    layer: tl.tuple,
    first: tl.tensor,
    STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Outputs from `first` on of a 3x3 convolution, as one product over all taps and channels.

    The pixels at `place` in `frame` are (y, x) in the image. A step takes DEPTH inputs.
    """
    INPUTS: tl.constexpr = (9 * STRIDE + DEPTH - 1) // DEPTH * DEPTH
    height = _whole_cells(height)
    width = _whole_cells(width)
    # A bit for each tap that lies inside the padded image.
    taps = tl.where(x > 0, 1, 0) | 2 | tl.where(x < width - 1, 4, 0)
    taps = tl.where(y > 0, taps, 0) | taps << 3 | tl.where(y < height - 1, taps << 6, 0)
    corners = (place - width - 1) * STRIDE
    to_next_row = (width - 3) * STRIDE
    k = tl.arange(0, DEPTH)[None, :]
    total = tl.zeros((place.shape[0], OUTPUTS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        tap = (start + k) // STRIDE
        offsets = start + k + tap // 3 * to_next_row  # the three taps of a row are adjacent
        patches = _load_parts(frame, corners + offsets, (taps >> tap & 1) != 0)
        weight = matrix(layer[0], first * INPUTS + start, INPUTS, DEPTH, OUTPUTS)
        total = add_dot(total, patches, weight)
    return total + vector(layer[1] + first, OUTPUTS)


@_for_any_size
def ccm(
    stream: tl.tensor,
    levels: tl.tuple,
    frame: tl.tuple,
    expand: tl.tuple,
    reduce: tl.tuple,
    next_norm1: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    top: tl.tensor,
    down: tl.tensor,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDE: tl.constexpr,
    HEAD: tl.constexpr,
    HIDDEN: tl.constexpr,
    CHUNK: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Adds CCM to the stream, CHUNK hidden channels at a time, and pools for the next block."""
    _, y, x, place = _locate(width, down, PIXELS)
    y += top
    mixed = tl.zeros((PIXELS, WIDE), tl.float32)
    for first in range(0, HIDDEN, CHUNK):
        hidden = _convolve(frame, place, y, x, height, width, expand, first, STRIDE, CHUNK, DEPTH)
        weight = matrix(reduce[0], first, HIDDEN, CHUNK, WIDE)
        mixed = add_dot(mixed, split(gelu(hidden), frame), weight)
    mixed += vector(reduce[1], WIDE) + _load(stream, _rows(PIXELS), STRIDE, WIDE)
    _store(stream, _rows(PIXELS), mixed, STRIDE)
    _pool(layer_norm(mixed, next_norm1, DIM), levels, DIM, HEAD)


@_for_any_size
def to_image(
    frame: tl.tuple,
    output: tl.tensor,
    to_img: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    top: tl.tensor,
    down: tl.tensor,
    COLOURS: tl.constexpr,
    SCALE: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Runs the last convolution and the pixel shuffle, and crops. `output` is the strip's part."""
    image, y, x, place = _locate(width, down, PIXELS)
    first = tl.program_id(1) * CHUNK
    values = _convolve(frame, place, top + y, x, height, width, to_img, first, STRIDE, CHUNK, DEPTH)
    n = first + tl.arange(0, CHUNK)[None, :]
    rows = tl.minimum(height - top, down * 64)
    line = ((image * COLOURS + n // (SCALE * SCALE)) * rows + y) * SCALE + n // SCALE % SCALE
    inside = (y < rows) & (x < width) & (n < COLOURS * SCALE * SCALE)
    tl.store(output + (line * width + x) * SCALE + n % SCALE, values, inside)
