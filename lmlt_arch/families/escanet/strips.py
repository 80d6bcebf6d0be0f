"""ESCANet in strips. SEM needs means over the whole image, so one feature map is kept."""

from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.archs.escanet_arch import (
    ESAB,
    SEM,
    Block,
    ESCANet,
    Variant,
    adaptive_max_pool,
    halves,
)
from lmlt_arch.families.parts import Operator, output_strips, shallow, with_neighbours


def covers(network: ESCANet) -> bool:
    return network.layer_norm and network.variant == Variant()


def run(network: ESCANet, images: Tensor, rows: int) -> Iterator[Tensor]:
    rows = max(rows, 16)
    strips = list(shallow(network.head, images, rows))
    for block in cast(Iterable[Block], network.unimix):
        norm, sem = cast(nn.Sequential, block.se_block)
        _add_sem(norm, cast(SEM, sem), strips, *images.shape[2:])
        for x, mixed in with_neighbours(cast(nn.Sequential, block.ce_block), strips):
            x.add_(mixed)
    both = zip(strips, shallow(network.head, images, rows), strict=True)
    return output_strips(network.tail, (x + first for x, first in both), images, network.scale)


def _add_sem(norm: Operator, sem: SEM, strips: list[Tensor], h: int, w: int) -> None:
    narrowed = []
    sums = []
    for x in strips:
        coarse, fine = halves(sem.ccm(norm(x)))
        narrowed.append(adaptive_max_pool(coarse, (x.shape[2], max(w // 8, 1))))
        sums.append(fine.sum((2, 3), dtype=x.dtype))
    pooled = adaptive_max_pool(torch.cat(narrowed, dim=2), (max(h // 8, 1), max(w // 8, 1)))
    coarse = F.interpolate(sem.pointwise(sem.depthwise(pooled)), (h, pooled.shape[3]))
    fine_mean = torch.stack(sums).sum(0) / (h * w)
    gate = sem.eca_layer(fine_mean)
    coarse_mean = F.interpolate(coarse.mean(2, keepdim=True), (1, w)).mean(3, keepdim=True)
    key = sem.join(coarse_mean, fine_mean[:, :, None, None] * gate)

    for x, context in zip(strips, coarse.split(strips[0].shape[2], dim=2), strict=True):
        mixed = sem.ccm(norm(x))
        joined = sem.join(sem.grid.resize(context, x), halves(mixed)[1] * gate)
        joined.mul_(cast(ESAB, sem.esab).weight(joined, key))
        y = F.gelu(sem.last_pointwise(sem.layernorm(joined)))
        x.add_(y * mixed if sem.split else y)
