"""ESCANet as an ONNX graph for any size, with no tensor above rank 4. Features are (N, H, W, C)."""

from collections.abc import Iterable
from typing import Any, cast

import torch

from lmlt_arch.archs.escanet_arch import CEM, ESAB, POOLING, SEM, Block, ESCANet
from lmlt_arch.families.escanet.indexed_grid import LONGEST_WINDOW, nearest_cells, windows
from lmlt_arch.families.onnx_graph import Value, arange, concatenate


def build(network: ESCANet, images: Value, dtype: torch.dtype) -> Value:
    """The blocks' branches compute in `dtype`. Their means and norms stay in float32."""
    x = shallow = images.conv(network.head).channels_last()
    for block in cast(Iterable[Block], network.unimix):
        parts: list[Any] = [part for part in (block.se_block, block.ce_block) if part is not None]
        for part in parts:
            layer, branch = (part[1], x.norm(part[0])) if network.layer_norm else (part, x)
            branch = branch.to(dtype)
            branch = _sem(layer, branch, images) if isinstance(layer, SEM) else _cem(layer, branch)
            x = x + branch.to(x.dtype)
    return (x + shallow).channels_first().conv(network.tail[0]).pixel_shuffle(network.scale)


def _pointwise(x: Value, layer: Any) -> Value:
    return x.linear(layer.weight, layer.bias)


def _sem(layer: SEM, x: Value, images: Value) -> Value:
    mixed = _pointwise(x, layer.ccm)
    coarse, fine = mixed.split(2, layer.ccm.out_channels // 2)
    coarse = _pool(coarse, images).channels_first().conv(layer.depthwise).conv(layer.pointwise)
    coarse = _resize(coarse.channels_last(), images)
    gate = _mean(fine).convolve(layer.eca_layer.conv.weight[None])
    fine = fine * gate.apply("Sigmoid").to(x.dtype)

    y = (concatenate([coarse, fine]) if layer.split else coarse + fine).to(torch.float32)
    if layer.esab_after_norm:
        y = _esab(layer, y.norm(layer.layernorm))
    else:
        y = _esab(layer, y).norm(layer.layernorm)
    y = _pointwise(y.to(x.dtype), layer.last_pointwise).gelu()
    return y * mixed if layer.split else y


def _mean(x: Value) -> Value:
    """A sum over the image would overflow float16. One axis at a time rounds less."""
    return x.to(torch.float32).apply("ReduceMean", axes=(1,)).apply("ReduceMean", axes=(2,))


def _esab(layer: SEM, x: Value) -> Value:
    if not isinstance(layer.esab, ESAB):
        return x
    dim = layer.last_pointwise.in_channels
    query, key = (
        t.apply("LayerNormalization", torch.ones(dim), epsilon=1e-12) for t in (x, _mean(x))
    )
    opposite = query @ (key / -float(dim)).reshape(0, 1, dim, 1)  # 1 - sigmoid(c) is sigmoid(-c)
    return x * opposite.apply("Sigmoid").apply("Pow", layer.esab.alpha)


def _cem(layer: CEM, x: Value) -> Value:
    q, p = _pointwise(x, layer.proj).split(2, layer.proj.out_channels // 2)
    q = q.channels_first().conv(layer.path_q[0]).conv(layer.path_q[1]).conv(layer.path_q[2])
    q = q.channels_last().gelu()
    proj_out = layer.proj_out or layer.proj
    if layer.split:
        return _pointwise(concatenate([q, p]), proj_out)
    return _pointwise(q * p, proj_out) + x


def _sizes(images: Value, axis: int) -> tuple[Value, Value]:
    """Returns the length of an axis, and its length in the coarse grid."""
    size = images.size(axis)
    return size, (size / POOLING).maximum(1)


def _pool(x: Value, images: Value) -> Value:
    for axis in (2, 3):
        size, count = _sizes(images, axis)
        index = windows(arange(count), size, count).reshape(-1)
        # MaxPool reaches only the last two axes, so rows and columns swap places each time.
        x = x.gather(1, index).permute(0, 2, 1, 3).max_pool(LONGEST_WINDOW, 1)
    return x


def _resize(x: Value, images: Value) -> Value:
    for axis in (3, 2):
        size, count = _sizes(images, axis)
        x = x.gather(axis - 1, nearest_cells(arange(size), size, count))
    return x
