"""LMLT in strips. Blocks trail one another down the image, so memory does not grow with height."""

from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.archs.lmlt_arch import (
    CELL,
    LHSB,
    LMLT,
    WINDOW,
    Block,
    WindowAttention,
    mirror_to_cells,
)
from lmlt_arch.families.parts import output_strips, shallow, shallow_copy, with_neighbours

MAX_WINDOWS = 65_535  # in one call of torch's fused attention on CUDA


def run(network: LMLT, images: Tensor, rows: int) -> Iterator[Tensor]:
    h, w = images.shape[2:]
    rows = max(rows // CELL, 1) * CELL
    padded = mirror_to_cells(images)
    deep = shallow(network.to_feat, padded, rows)
    for block in cast(Iterable[Block], network.feats):
        deep = _block(block, deep)
    both = zip(deep, shallow(network.to_feat, padded, rows), strict=True)
    s = network.scale
    outputs = output_strips(network.to_img, (x + first for x, first in both), images, s)
    return (out[:, :, : (h - i * rows) * s, : w * s] for i, out in enumerate(outputs))


def _block(block: Block, strips: Iterable[Tensor]) -> Iterator[Tensor]:
    lhsb = block.lhsb if block.lhsb.variant.position == "rpe" else _fused(block.lhsb)
    attended = (x.add_(lhsb(block.norm1(x))) for x in strips)
    for x, mixed in with_neighbours(lambda framed: block.ccm(block.norm2(framed)), attended):
        yield x.add_(mixed)


class _FusedAttention(WindowAttention):
    def attend(self, *qkv: Tensor) -> Tensor:
        d = self.proj.in_features // self.heads
        heads = [t.reshape(-1, WINDOW**2, self.heads, d).transpose(1, 2) for t in qkv]
        if qkv[0].is_cuda:  # its fused kernels want heads of a multiple of 8; zeros change nothing
            heads = [F.pad(t, (0, -d % 8)) for t in heads]
        parts = [
            F.scaled_dot_product_attention(q, k, v, scale=d**-0.5)
            for q, k, v in zip(*(t.split(MAX_WINDOWS // self.heads) for t in heads), strict=True)
        ]
        out = torch.cat(parts) if len(parts) > 1 else parts[0]
        return out[..., :d].transpose(1, 2).flatten(2)


def _fused(lhsb: LHSB) -> nn.Module:
    """Returns a copy with fused attention that shares the weights. The original is not changed."""
    levels = nn.ModuleList(shallow_copy(level, _FusedAttention) for level in lhsb.mfr)
    return shallow_copy(lhsb, children={"mfr": levels})
