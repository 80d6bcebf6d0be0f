"""The plain networks: the published maths, step by step, in eager NCHW PyTorch.

They are the benchmark's baseline and, in float64, the tests' answer key. They share weights with
the networks in `archs` but no code, and get neither tuning nor handicap.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.archs.lmlt_arch import LMLT
from lmlt_arch.common.errors import UserError

Pool = Callable[[Tensor], Tensor]


def _adaptive_pool(x: Tensor) -> Tensor:
    h, w = (int(side) for side in x.shape[2:])
    return F.adaptive_max_pool2d(x, (max(h // 8, 1), max(w // 8, 1)))


class Plain(nn.Module):
    """Runs the weights of an `LMLT` or an `ESCANet` the plain way.

    `pool` stands in for ESCANet's adaptive pooling under a runtime that lacks it.
    """

    def __init__(self, network: Any, pool: Pool = _adaptive_pool) -> None:
        super().__init__()
        if network.variant != type(network.variant)():
            raise UserError("The plain baseline covers the published networks, not ablations.")
        self.network, self.pool = network, pool

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.network, LMLT):
            return _lmlt(self.network, x)
        return _escanet(self.network, x, self.pool)


def _norm(layer: Any, x: Tensor) -> Tensor:
    centred = x - x.mean(1, keepdim=True)
    x = centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()
    return layer.weight[:, None, None] * x + layer.bias[:, None, None]


def _reflect(x: Tensor, axis: int) -> Tensor:
    size = int(x.shape[axis])
    there_and_back = [*range(size), *range(size - 2, 0, -1)]
    index = [there_and_back[i % len(there_and_back)] for i in range(size + -size % 64)]
    return x.index_select(axis, torch.tensor(index, device=x.device))


def _attention(layer: Any, x: Tensor) -> Tensor:
    n, c, h, w = (int(side) for side in x.shape)
    windows = x.reshape(n, c, h // 8, 8, w // 8, 8).permute(0, 2, 4, 3, 5, 1).reshape(-1, 64, c)
    q, k, v = layer.qkv(windows).chunk(3, dim=2)
    lepe = layer.get_v(v.transpose(1, 2).contiguous().view(-1, c, 8, 8))
    out = (q * c**-0.5 @ k.transpose(1, 2)).softmax(2) @ v + lepe.flatten(2).transpose(1, 2)
    out = layer.proj(out).reshape(n, h // 8, w // 8, 8, 8, c)
    return out.permute(0, 5, 1, 3, 2, 4).reshape(n, c, h, w).contiguous()


def _lhsb(layer: Any, x: Tensor) -> Tensor:
    h, w = (int(side) for side in x.shape[2:])
    chunks, outputs, below = x.chunk(4, dim=1), [], None
    for i in (3, 2, 1, 0):
        level = F.adaptive_max_pool2d(chunks[i], (h >> i, w >> i)) if i else chunks[i]
        if below is not None:
            level = level + F.interpolate(below, scale_factor=2.0)
        below = _attention(layer.mfr[i], level)
        outputs.append(F.interpolate(below, size=(h, w)) if i else below)
    return F.gelu(layer.aggr(torch.cat(outputs, dim=1))) * x


def _lmlt(network: Any, image: Tensor) -> Tensor:
    h, w = image.shape[2:]
    x = shallow = network.to_feat(_reflect(_reflect(image, 2), 3))
    for block in network.feats:
        x = x + _lhsb(block.lhsb, _norm(block.norm1, x))
        x = x + block.ccm.ccm(_norm(block.norm2, x))
    return network.to_img((x + shallow)[:, :, :h, :w])


def _esab(x: Tensor) -> Tensor:
    query = x - x.mean(1, keepdim=True)
    key = query.mean((2, 3), keepdim=True)
    squares = query.pow(2).sum(1, keepdim=True) * key.pow(2).sum(1, keepdim=True)
    correlation = (query * key).sum(1, keepdim=True) / (squares + 1e-30).sqrt()
    return x * (1 - correlation.sigmoid()) ** 0.5


def _sem(layer: Any, x: Tensor, pool: Pool) -> Tensor:
    h, w = (int(side) for side in x.shape[2:])
    mixed = layer.ccm(x)
    coarse, fine = mixed.chunk(2, dim=1)
    coarse = F.interpolate(layer.pointwise(layer.depthwise(pool(coarse))), size=(h, w))
    gate = layer.eca_layer.conv(fine.mean((2, 3)).unsqueeze(1)).sigmoid()
    fine = fine * gate.transpose(1, 2).unsqueeze(3)
    joined = torch.cat([coarse, fine], dim=1) if layer.split else coarse + fine
    y = F.gelu(layer.last_pointwise(_norm(layer.layernorm, _esab(joined))))
    return y * mixed if layer.split else y


def _cem(layer: Any, x: Tensor) -> Tensor:
    q, p = layer.proj(x).chunk(2, dim=1)
    q = layer.path_q(q)
    return layer.proj_out(torch.cat([q, p], dim=1)) if layer.split else layer.proj_out(q * p) + x


def _escanet(network: Any, image: Tensor, pool: Pool) -> Tensor:
    x = shallow = network.head(image.contiguous())
    for block in network.unimix:
        for step, part in ((partial(_sem, pool=pool), block.se_block), (_cem, block.ce_block)):
            x = x + (step(part[1], _norm(part[0], x)) if network.layer_norm else step(part, x))
    return network.tail(x + shallow)
