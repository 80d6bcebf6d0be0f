"""LMLT as an ONNX graph for any size, with no tensor above rank 4.

Cutting an image into windows takes rank 6. So each LHSB instead gathers the pixels once, cell
by cell, in Z-order (Morton order), into (N, windows, 64, C). In that order, every aligned square
is a run of pixels. A window of any level is then a run of 64, pooling by f takes the maximum of
each run of f * f, and upsampling repeats each pixel f * f times.
"""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.archs.lmlt_arch import CELL, LHSB, LMLT, WINDOW, Block, WindowAttention
from lmlt_arch.families.onnx_graph import Value, arange, concatenate

PIXELS = WINDOW**2

# The place of (row, column) in a cell's Z-order is 2 * _SPREAD[row] + _SPREAD[column].
_SPREAD = torch.tensor([int(f"{index:b}", 4) for index in range(CELL)], device="cpu")
_PIXEL_AT = (2 * _SPREAD[:, None] + _SPREAD).flatten().argsort()
_ROWS = _PIXEL_AT // CELL  # of each place
_COLUMNS = _PIXEL_AT % CELL
# How far each pixel of a window lies below, and to the right of, each other one.
_DOWN, _ACROSS = (along[:PIXELS, None] - along[:PIXELS] for along in (_ROWS, _COLUMNS))


def build(network: LMLT, images: Value, dtype: torch.dtype) -> Value:
    """The blocks' branches compute in `dtype`. All else stays in float32."""
    padded = _mirror_to_cells(images)
    to_z_order, to_rows = _orders(padded.size(2), padded.size(3))
    dim = network.to_feat.out_channels

    x = shallow = padded.conv(network.to_feat).channels_last()
    for block in cast(Iterable[Block], network.feats):
        windows = x.norm(block.norm1).to(dtype).reshape(0, -1, dim).gather(1, to_z_order)
        x = x + _lhsb(block.lhsb, windows, dim).reshape(0, -1, dim).gather(1, to_rows).to(x.dtype)

        hidden = x.norm(block.norm2).to(dtype).channels_first().conv(block.ccm.ccm[0]).gelu()
        x = x + hidden.conv(block.ccm.ccm[2]).channels_last().to(x.dtype)
    output = (x + shallow).channels_first().conv(network.to_img[0])
    return _crop(output, images).pixel_shuffle(network.scale)


def _mirror_to_cells(images: Value) -> Value:
    padded = images
    for axis in (2, 3):
        size = images.size(axis)
        index = arange((size + (CELL - 1)) / CELL * CELL)
        last = size - 1
        period = (last * 2).maximum(1)
        index = index - index / period * period
        padded = padded.gather(axis, last - (index - last).apply("Abs"))
    return padded


def _crop(padded: Value, images: Value) -> Value:
    size = Value("Shape", torch.int64, (images,), {"start": 2})
    cropped = padded.apply("Slice", [0, 0], size, [2, 3])
    # ONNX's shape inference, by which chaiNNer finds the scale, cannot follow that Slice. It does
    # follow a broadcast with the input.
    return cropped + images.apply("Slice", [0], [1], [1]) * 0.0


def _orders(height: Value, width: Value) -> tuple[Value, Value]:
    """Returns indices to Z-order, of shape (windows, 64), and back, of shape (H, W)."""
    tops = arange(height * width, width * CELL).reshape(-1, 1, 1)
    lefts = arange(width, CELL).reshape(-1, 1)
    to_z_order = tops + lefts + (width * _ROWS + _COLUMNS)
    to_rows = (tops + 2 * _SPREAD).reshape(-1, 1) + (lefts * CELL + _SPREAD).reshape(-1)
    return to_z_order.reshape(-1, PIXELS), to_rows


def _lhsb(layer: LHSB, x: Value, dim: int) -> Value:
    variant = layer.variant
    step = 2 if variant.pooling else 1
    c = dim // variant.levels
    outputs: dict[int, Value] = {}  # from the coarsest level to the finest
    for level, chunk in reversed(list(enumerate(x.split(variant.levels, c)))):
        chunk = _pool(chunk, step**level, c)
        if outputs and variant.connection:
            chunk = chunk + _upsample(outputs[level + 1], step, c)
        outputs[level] = _attention(cast(WindowAttention, layer.mfr[level]), chunk)

    merged = concatenate([_upsample(out, step**level, c) for level, out in outputs.items()])
    if isinstance(layer.aggr, nn.Conv2d):
        merged = merged.linear(layer.aggr.weight, layer.aggr.bias)
    if variant.gelu:
        merged = merged.gelu()
    return merged * x if variant.modulation else merged


def _pool(x: Value, factor: int, c: int) -> Value:
    return x if factor == 1 else x.max_pool(factor**2, 1).reshape(0, -1, PIXELS, c)


def _upsample(x: Value, factor: int, c: int) -> Value:
    return x if factor == 1 else x.apply("Tile", [1, 1, 1, factor**2]).reshape(0, -1, PIXELS, c)


def _attention(layer: WindowAttention, x: Value) -> Value:
    """What is linear is multiplied out here, once, which leaves the graph fewer operators."""
    c = layer.proj.in_features
    d = layer.proj.in_features // layer.heads
    to_q, to_k, to_v = layer.qkv.weight.view(3, layer.heads, d, c)
    # The keys' bias shifts a whole row of scores, which the softmax undoes.
    q_bias, _, v_bias = layer.qkv.bias.view(3, layer.heads, d)

    heads = []
    for head in range(layer.heads):
        keyed = to_k[head].T * d**-0.5  # the queries take over the keys' weights
        scores = x.linear(keyed @ to_q[head], keyed @ q_bias[head]) @ x.permute(0, 1, 3, 2)
        if layer.position == "rpe":
            scores = scores + layer.relative_bias[head, _DOWN + WINDOW - 1, _ACROSS + WINDOW - 1]
        v = x @ to_v[head].T
        out = scores.apply("Softmax") @ v
        if layer.position == "lepe":
            matrices = _lepe_matrices(layer.get_v.weight[head * d : (head + 1) * d], x.dtype)
            out = out + (v.channels_first() @ matrices).channels_last()
        heads.append(out)

    # The values' bias passes through the attention as it is, and through LePE by position.
    bias = v_bias.flatten()
    if layer.position == "lepe":
        square = layer.get_v(bias.view(c, 1, 1).expand(c, WINDOW, WINDOW))
        bias = bias + square[:, _ROWS[:PIXELS], _COLUMNS[:PIXELS]].T
    return concatenate(heads).linear(layer.proj.weight, layer.proj(bias))


def _lepe_matrices(kernels: Tensor, dtype: torch.dtype) -> Value:
    """On one window, each channel's 3x3 kernel is a 64x64 matrix.

    The graph looks its entries up, which keeps the file small. Runtimes do so once, as they load.
    """
    taps = F.pad(kernels, (1, 1, 1, 1)).flatten(1).to(dtype)
    index = (_DOWN.clamp(-2, 2) + 2) * 5 + _ACROSS.clamp(-2, 2) + 2
    return Value("Gather", dtype, (taps, index), {"axis": 1})
