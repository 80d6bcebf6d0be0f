"""LMLT's published maths, step by step, in eager NCHW PyTorch."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from lmlt_arch.archs.lmlt_arch import LHSB, LMLT, Block, WindowAttention
from lmlt_arch.families.parts import norm


def _reflect(x: Tensor, axis: int) -> Tensor:
    size = int(x.shape[axis])
    there_and_back = [*range(size), *range(size - 2, 0, -1)]
    index = [there_and_back[i % len(there_and_back)] for i in range(size + -size % 64)]
    return x.index_select(axis, torch.tensor(index, device=x.device))


def _attention(layer: WindowAttention, x: Tensor) -> Tensor:
    n, c, h, w = (int(side) for side in x.shape)
    windows = x.reshape(n, c, h // 8, 8, w // 8, 8).permute(0, 2, 4, 3, 5, 1).reshape(-1, 64, c)
    q, k, v = layer.qkv(windows).chunk(3, dim=2)
    lepe = layer.get_v(v.transpose(1, 2).contiguous().view(-1, c, 8, 8))
    out = (q * c**-0.5 @ k.transpose(1, 2)).softmax(2) @ v + lepe.flatten(2).transpose(1, 2)
    out = layer.proj(out).reshape(n, h // 8, w // 8, 8, 8, c)
    return out.permute(0, 5, 1, 3, 2, 4).reshape(n, c, h, w).contiguous()


def _lhsb(layer: LHSB, x: Tensor) -> Tensor:
    h, w = (int(side) for side in x.shape[2:])
    chunks = x.chunk(4, dim=1)
    outputs = []
    below = None
    for i in (3, 2, 1, 0):
        level = F.adaptive_max_pool2d(chunks[i], (h >> i, w >> i)) if i else chunks[i]
        if below is not None:
            level = level + F.interpolate(below, scale_factor=2.0)
        below = _attention(cast(WindowAttention, layer.mfr[i]), level)
        outputs.append(F.interpolate(below, size=(h, w)) if i else below)
    return F.gelu(layer.aggr(torch.cat(outputs, dim=1))) * x


def run(network: LMLT, image: Tensor, exporting: bool) -> Tensor:
    h, w = image.shape[2:]
    x = shallow = network.to_feat(_reflect(_reflect(image, 2), 3))
    for block in cast(Iterable[Block], network.feats):
        x = x + _lhsb(block.lhsb, norm(block.norm1, x))
        x = x + block.ccm.ccm(norm(block.norm2, x))
    if network.training:
        return network.to_img((x + shallow)[:, :, :h, :w])
    return network.to_img(x + shallow)[:, :, : h * network.scale, : w * network.scale]
