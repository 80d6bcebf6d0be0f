"""A network's weights as the one flat array that the fused kernel reads.

Each function here mirrors a constructor in kernel/*.h: the two must agree on the order.
Layers are folded together in float64.
"""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lmlt_arch.archs.lmlt_arch import LMLT

Array = NDArray[Any]
Parts = Iterator[Any]  # each becomes a float32 array

PANEL = 12
MAX_PAIRED = 256
WINOGRAD_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)


def pack(network: Any, bfloat16: bool) -> Array:
    return _joined((_lmlt if isinstance(network, LMLT) else _escanet)(network, bfloat16))


def pack_convolution(weight: torch.Tensor, bias: torch.Tensor) -> Array:
    return _joined(_winograd(SimpleNamespace(weight=weight, bias=bias)))


def _joined(parts: Parts) -> Array:
    return np.concatenate([np.asarray(part, np.float32).ravel() for part in parts])


def _read(layer: Any) -> tuple[Array, Array]:
    weight, bias = (p.detach().numpy().astype(np.float64) for p in (layer.weight, layer.bias))
    return weight.reshape(len(weight), -1), bias


def _panels(matrix: Array) -> Array:
    """(outputs, ...) to (panels, ..., PANEL)."""
    padding = np.zeros((-len(matrix) % PANEL, *matrix.shape[1:]), matrix.dtype)
    padded = np.concatenate([matrix, padding])
    return np.moveaxis(padded.reshape(-1, PANEL, *matrix.shape[1:]), 1, -1)


def _dense(weight: Array, bias: Array, bfloat16: bool = False) -> Parts:
    outputs, inputs = weight.shape
    paired = bfloat16 and inputs % 2 == 0 and inputs <= MAX_PAIRED
    if paired:
        weight = torch.tensor(weight).bfloat16().contiguous().view(torch.float32).numpy()
    yield from ((outputs, inputs, paired), bias, _panels(weight))


def taps_to_points() -> Array:
    """(36, 9): from a 3x3 kernel to its values at Winograd's points."""
    at_points = [
        np.array([1, p, p * p]) / math.prod(p - other for other in WINOGRAD_POINTS if other != p)
        for p in WINOGRAD_POINTS
    ]
    side = np.array([*at_points, [0, 0, 1]])
    return np.kron(side, side)


def _winograd(layer: Any) -> Parts:
    weight, bias = _read(layer)
    transformed = taps_to_points() @ weight.reshape(len(weight), -1, 9).transpose(0, 2, 1)
    yield from (layer.weight.shape[:2], bias, _panels(transformed.astype(np.float32)))


def _norm(layer: Any) -> Parts:
    yield from (len(layer.weight), *_read(layer))


def _taps(depthwise: Any) -> Array:
    return np.column_stack(_read(depthwise))


def _lmlt(network: Any, bfloat16: bool) -> Parts:
    yield from _dense(*_read(network.to_feat))
    yield from _winograd(network.to_img[0])
    for block in network.feats:
        yield from _norm(block.norm1)
        aggr, aggr_bias = _read(block.lhsb.aggr)
        aggr_by_level = np.split(aggr, 4, axis=1)[::-1]
        for level, attention in enumerate(block.lhsb.mfr):
            qkv, qkv_bias = _read(attention.qkv)
            proj, proj_bias = _read(attention.proj)
            c, share = len(proj), aggr_by_level[level]
            qkv[:c] *= math.log2(math.e) / math.sqrt(c)
            qkv_bias[:c] *= math.log2(math.e) / math.sqrt(c)
            yield from _dense(qkv, qkv_bias)
            yield _taps(attention.get_v)
            yield from _dense(proj, proj_bias)
            yield from _dense(share @ proj, share @ proj_bias + (aggr_bias if level == 0 else 0))
        yield from _norm(block.norm2)
        yield from _winograd(block.ccm.ccm[0])
        yield from _dense(*_read(block.ccm.ccm[2]), bfloat16)


def _escanet(network: Any, bfloat16: bool) -> Parts:
    half = network.head.out_channels // 2
    yield from _dense(*_read(network.head))
    yield from _winograd(network.tail[0])
    for block in network.unimix:
        (sem_norm, sem), (cem_norm, cem) = block.se_block, block.ce_block
        ccm, ccm_bias = _read(sem.ccm)
        yield from _norm(sem_norm)
        yield from _dense(ccm[:half], ccm_bias[:half], bfloat16)
        yield from _dense(ccm[half:], ccm_bias[half:], bfloat16)
        yield from (half, _taps(sem.depthwise))
        yield from _dense(*_read(sem.pointwise))
        yield sem.eca_layer.conv.weight.detach().numpy()
        yield from _norm(sem.layernorm)
        yield from _dense(*_read(sem.last_pointwise), bfloat16)

        (expand, expand_bias), (reduce, reduce_bias) = map(_read, cem.path_q[1:3])
        out, out_bias = _read(cem.proj_out)
        yield from _norm(cem_norm)
        yield from _dense(*_read(cem.proj), bfloat16)
        yield from (half, _taps(cem.path_q[0]))
        yield from _dense(reduce @ expand, reduce @ expand_bias + reduce_bias, bfloat16)
        yield from _dense(out[:, :half], out_bias, bfloat16)
        yield from _dense(out[:, half:], 0 * out_bias, bfloat16)
