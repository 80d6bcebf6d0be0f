"""Both networks in horizontal strips, with PyTorch's operators, on any device.

Every strip is computed from exactly the pixels that the whole image would give it: no seams.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lmlt_arch.archs.escanet_arch import ESCANet, halves
from lmlt_arch.archs.lmlt_arch import CELL, LMLT, mirror_to_cells

# Pixels per strip: what stays in a CPU's cache, and what keeps a GPU busy.
CPU_PIXELS, GPU_PIXELS = 1 << 14, 1 << 20

Layer = Callable[[Tensor], Tensor]


def run(network: Any, images: Tensor) -> Tensor:
    n, _, _, w = images.shape
    rows = (CPU_PIXELS if images.is_cpu else GPU_PIXELS) // (n * w)
    if isinstance(network, LMLT):
        return _lmlt(network, images, max(rows // CELL, 1) * CELL)
    if network.layer_norm and network.variant == type(network.variant)():
        return _escanet(network, images, max(rows, 16))
    return ESCANet.forward(network, images)


def _with_neighbours(
    layer: Layer, strips: Iterable[Tensor], scale: int = 1
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each strip, and its share of a layer that looks one row up and down. The caller may
    overwrite a strip once it has it."""
    stream = iter(strips)
    strip = next(stream)
    above = strip[:, :, :0]
    for below in chain(stream, [above]):
        framed = torch.cat([t.permute(0, 2, 3, 1) for t in (above, strip, below[:, :, :1])], dim=1)
        result = layer(framed.permute(0, 3, 1, 2))
        result = result.narrow(2, above.shape[2] * scale, strip.shape[2] * scale)
        above = strip[:, :, -1:].clone()
        yield strip, result
        strip = below


def _shallow(first: Layer, images: Tensor, rows: int) -> Iterator[Tensor]:
    return (out.to(images.dtype) for _, out in _with_neighbours(first, images.split(rows, dim=2)))


def _output(last: Layer, strips: Iterable[Tensor], images: Tensor, scale: int) -> Tensor:
    n, _, h, w = images.shape
    output, top = images.new_empty(n, 3, h * scale, w * scale), 0
    # In full precision: half precision has too few digits for the final pixels.
    full = torch.autocast(images.device.type, enabled=False)(last)
    for _, part in _with_neighbours(full, strips, scale):
        output[:, :, top : top + part.shape[2]] = part
        top += part.shape[2]
    return output


def _lmlt_block(block: Any, strips: Iterable[Tensor]) -> Iterator[Tensor]:
    attended = (x.add_(block.lhsb(block.norm1(x))) for x in strips)
    for x, mixed in _with_neighbours(lambda framed: block.ccm(block.norm2(framed)), attended):
        yield x.add_(mixed)


def _lmlt(network: Any, images: Tensor, rows: int) -> Tensor:
    """Blocks trail one another down the image, so memory does not grow with its height."""
    h, w = images.shape[2:]
    padded = mirror_to_cells(images)
    deep = _shallow(network.to_feat, padded, rows)
    for block in network.feats:
        deep = _lmlt_block(block, deep)
    both = zip(deep, _shallow(network.to_feat, padded, rows), strict=True)
    cropped = ((x + first)[:, :, : h - i * rows, :w] for i, (x, first) in enumerate(both))
    return _output(network.to_img, cropped, images, network.scale)


def _add_sem(norm: Layer, sem: Any, strips: list[Tensor], h: int, w: int) -> None:
    narrowed, sums = [], []
    for x in strips:
        coarse, fine = halves(sem.ccm(norm(x)))
        narrowed.append(F.adaptive_max_pool2d(coarse, (x.shape[2], max(w // 8, 1))))
        sums.append(fine.sum((2, 3), dtype=x.dtype))
    pooled = F.adaptive_max_pool2d(torch.cat(narrowed, dim=2), (max(h // 8, 1), max(w // 8, 1)))
    coarse = F.interpolate(sem.pointwise(sem.depthwise(pooled)), (h, pooled.shape[3]))
    fine_mean = torch.stack(sums).sum(0) / (h * w)
    gate = sem.eca_layer(fine_mean)
    coarse_mean = F.interpolate(coarse.mean(2, keepdim=True), (1, w)).mean(3, keepdim=True)
    key = sem.join(coarse_mean, fine_mean[:, :, None, None] * gate)

    for x, context in zip(strips, coarse.split(strips[0].shape[2], dim=2), strict=True):
        mixed = sem.ccm(norm(x))
        joined = sem.join(sem.grid.resize(context, x), halves(mixed)[1] * gate)
        y = F.gelu(sem.last_pointwise(sem.layernorm(joined.mul_(sem.esab.weight(joined, key)))))
        x.add_(y * mixed if sem.split else y)


def _escanet(network: Any, images: Tensor, rows: int) -> Tensor:
    """SEM needs means over the whole image, so one feature map is kept, and updated in place."""
    strips = list(_shallow(network.head, images, rows))
    for block in network.unimix:
        _add_sem(block.se_block[0], block.se_block[1], strips, *images.shape[2:])
        for x, mixed in _with_neighbours(block.ce_block, strips):
            x.add_(mixed)
    both = zip(strips, _shallow(network.head, images, rows), strict=True)
    return _output(network.tail, (x + first for x, first in both), images, network.scale)
