"""ESCANet's published maths, step by step, in eager NCHW PyTorch."""

from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.archs.escanet_arch import CEM, SEM, Block, ESCANet
from lmlt_arch.families.escanet.indexed_grid import IndexedGrid
from lmlt_arch.families.parts import Operator, norm

_INDEXED_POOL = IndexedGrid().pool


def _adaptive_pool(x: Tensor) -> Tensor:
    h, w = (int(side) for side in x.shape[2:])
    source = x.cpu() if x.device.type == "mps" else x  # there, torch takes the wrong windows
    return F.adaptive_max_pool2d(source, (max(h // 8, 1), max(w // 8, 1))).to(x.device)


def _esab(x: Tensor) -> Tensor:
    query = x - x.mean(1, keepdim=True)
    key = query.mean((2, 3), keepdim=True)
    squares = query.pow(2).sum(1, keepdim=True) * key.pow(2).sum(1, keepdim=True)
    correlation = (query * key).sum(1, keepdim=True) / (squares + 1e-30).sqrt()
    return x * (1 - correlation.sigmoid()) ** 0.5


def _sem(layer: SEM, x: Tensor, pool: Operator) -> Tensor:
    h, w = (int(side) for side in x.shape[2:])
    mixed = layer.ccm(x)
    coarse, fine = mixed.chunk(2, dim=1)
    coarse = F.interpolate(layer.pointwise(layer.depthwise(pool(coarse))), size=(h, w))
    gate = layer.eca_layer.conv(fine.mean((2, 3)).unsqueeze(1)).sigmoid()
    fine = fine * gate.transpose(1, 2).unsqueeze(3)
    joined = torch.cat([coarse, fine], dim=1) if layer.split else coarse + fine
    y = F.gelu(layer.last_pointwise(norm(layer.layernorm, _esab(joined))))
    return y * mixed if layer.split else y


def _cem(layer: CEM, x: Tensor) -> Tensor:
    q, p = layer.proj(x).chunk(2, dim=1)
    q = layer.path_q(q)
    out = cast(nn.Conv2d, layer.proj_out)
    return out(torch.cat([q, p], dim=1)) if layer.split else out(q * p) + x


def run(network: ESCANet, image: Tensor, exporting: bool) -> Tensor:
    sem = partial(_sem, pool=_INDEXED_POOL if exporting else _adaptive_pool)
    x = shallow = network.head(image.contiguous())
    for block in cast(Iterable[Block], network.unimix):
        steps: list[tuple[Any, Any]] = [(sem, block.se_block), (_cem, block.ce_block)]
        for step, part in steps:
            x = x + (step(part[1], norm(part[0], x)) if network.layer_norm else step(part, x))
    return network.tail(x + shallow)
