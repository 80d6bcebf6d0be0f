# SPDX-License-Identifier: MIT
# Copyright (c) 2026 the lmlt-arch contributors
"""LMLT: Low-to-high Multi-Level Vision Transformer for Image Super-Resolution.

The network of Jeongsoo Kim, Jongho Nang and Junsuk Choe (https://github.com/jwgdmkj/LMLT).
Attribute names are the keys of their checkpoints, so they never change.

Features have the shape (N, C, H, W) and lie channels-last in memory. This file needs only torch
(1.13 or later, Python 3.8 or later) and works alone in the `archs` folder of a BasicSR fork.
"""

from __future__ import annotations

import importlib
import json
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WINDOW = 8
CELL = 64  # one window of the coarsest level, in pixels: attention never looks past it


class Variant(NamedTuple):
    """The switches of the paper's ablations. The defaults are the published network."""

    levels: int = 4
    connection: bool = True  # each level adds the output of the one below
    pooling: bool = True  # level i works at 1 / 2^i of the size
    aggregation: bool = True  # a 1x1 convolution merges the levels
    gelu: bool = True  # on the merged levels
    modulation: bool = True  # the merged levels multiply the input
    position: str | None = "lepe"  # or "rpe", or None
    heads: int = 1  # per level


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of each pixel."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class WindowAttention(nn.Module):
    """Self-attention inside unshifted 8x8 windows, with locally-enhanced positional encoding."""

    def __init__(self, dim: int, variant: Variant, attn_drop: float, drop: float) -> None:
        super().__init__()
        self.heads = variant.heads
        self.position = variant.position
        self.attn_drop = attn_drop
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)
        self.drop = nn.Dropout(drop)
        if self.position == "lepe":
            self.get_v = nn.Conv2d(dim, dim, 3, padding=1, groups=dim)
        if self.position == "rpe":
            table = torch.empty(self.heads, 2 * WINDOW - 1, 2 * WINDOW - 1)
            self.relative_bias = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))

    def forward(self, x: Tensor) -> Tensor:
        n, c, h, w = x.shape
        grid = x.permute(0, 2, 3, 1).reshape(n, h // WINDOW, WINDOW, w // WINDOW, WINDOW, c)
        windows = grid.transpose(2, 3).reshape(-1, WINDOW**2, c)  # (windows, 64, c)

        q, k, v = self.qkv(windows).chunk(3, dim=-1)
        out = self.attend(q, k, v)
        if self.position == "lepe":  # sees each window alone, zero-padded at its edges
            squares = v.contiguous().view(-1, WINDOW, WINDOW, c).permute(0, 3, 1, 2)
            out = out + self.get_v(squares).permute(0, 2, 3, 1).flatten(1, 2)
        out = self.drop(self.proj(out))

        grid = out.reshape(n, h // WINDOW, w // WINDOW, WINDOW, WINDOW, c).transpose(2, 3)
        return grid.reshape(n, h, w, c).permute(0, 3, 1, 2)

    def attend(self, *qkv: Tensor) -> Tensor:
        """softmax(q k^T / sqrt(d)) v, from and to (windows, 64, c)."""
        d = self.proj.in_features // self.heads
        q, k, v = (t.reshape(-1, WINDOW**2, self.heads, d).transpose(1, 2) for t in qkv)
        scores = (q * d**-0.5) @ k.transpose(2, 3)  # (windows, heads, 64, 64)
        if self.position == "rpe":
            pixel = torch.arange(WINDOW**2, device=q.device)
            row = pixel.div(WINDOW, rounding_mode="floor")
            column = pixel % WINDOW
            down = row[:, None] - row
            across = column[:, None] - column
            scores = scores + self.relative_bias[:, down + WINDOW - 1, across + WINDOW - 1]
        weights = F.dropout(scores.softmax(-1), self.attn_drop, self.training)
        return (weights @ v).transpose(1, 2).flatten(2)


class LHSB(nn.Module):
    """Low-to-high self-attention block: each chunk of channels attends at its own resolution."""

    def __init__(self, dim: int, variant: Variant, attn_drop: float, drop: float) -> None:
        super().__init__()
        self.variant = variant
        self.mfr = nn.ModuleList(
            WindowAttention(dim // variant.levels, variant, attn_drop, drop)
            for _ in range(variant.levels)
        )
        self.aggr = nn.Conv2d(dim, dim, 1) if variant.aggregation else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        variant = self.variant
        step = 2 if variant.pooling else 1
        chunks = x.chunk(variant.levels, dim=1)

        outputs: list[Tensor] = []  # from the coarsest level to the finest
        for level in reversed(range(variant.levels)):
            chunk = pool(chunks[level], step**level)
            if outputs and variant.connection:
                chunk = chunk + upsample(outputs[-1], step)
            outputs.append(self.mfr[level](chunk))

        merged = outputs[0]
        for output in outputs[1:]:
            merged = torch.cat([upsample(merged, step), output], dim=1)
        merged = self.aggr(merged)
        if variant.gelu:
            merged = F.gelu(merged)
        return merged * x if variant.modulation else merged


class CCM(nn.Module):
    """Convolutional channel mixer, in place of a transformer's MLP."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.ccm = nn.Sequential(
            nn.Conv2d(dim, hidden, 3, padding=1), nn.GELU(), nn.Conv2d(hidden, dim, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.ccm(x)


class Block(nn.Module):
    def __init__(self, dim: int, lhsb: LHSB, ccm: CCM, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1 = ChannelNorm(dim)
        self.norm2 = ChannelNorm(dim)
        self.lhsb = lhsb
        self.ccm = ccm

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.stochastic_depth(self.lhsb(self.norm1(x)))
        return x + self.stochastic_depth(self.ccm(self.norm2(x)))

    def stochastic_depth(self, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return branch
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1, 1), self.drop_path)


class LMLT(nn.Module):
    """Pixels in 0 to 1, from (N, in_chans, H, W) to (N, in_chans, sH, sW).

    Tiny is dim 36 with 8 blocks, Small 36 with 12, Base 60 with 8, and Large 84 with 8.
    `scale` is another name for `upscaling_factor`. Further keywords are the fields of `Variant`.
    """

    def __init__(
        self,
        dim: int = 36,
        n_blocks: int = 8,
        ffn_scale: float = 2.0,
        upscaling_factor: int | None = None,
        *,
        scale: int | None = None,
        in_chans: int = 3,
        attn_drop_rate: float = 0.0,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        **switches: Any,
    ) -> None:
        super().__init__()
        variant = Variant(**switches)
        self.variant = variant
        factors = {s for s in (upscaling_factor, scale) if s is not None} or {4}
        hidden = int(dim * ffn_scale)
        if len(factors) > 1:
            raise ValueError(f"scale is {scale} but upscaling_factor is {upscaling_factor}")
        if min(dim, n_blocks, hidden, variant.heads, in_chans, *factors) < 1:
            raise ValueError("dim, n_blocks, ffn_scale, heads, in_chans and scale must be positive")
        if not 1 <= variant.levels <= 4 or dim % (variant.levels * variant.heads):
            raise ValueError(f"levels must be 1 to 4, and levels x heads must divide dim {dim}")
        if variant.position not in ("lepe", "rpe", None):
            raise ValueError(f"position must be lepe, rpe or null, not {variant.position!r}")
        if not all(0 <= rate < 1 for rate in (attn_drop_rate, drop_rate, drop_path_rate)):
            raise ValueError("drop rates must be at least 0 and below 1")
        self.scale = self.upscaling_factor = factors.pop()

        self.to_feat = nn.Conv2d(in_chans, dim, 3, padding=1)
        self.feats = nn.Sequential()
        for index in range(n_blocks):
            lhsb = LHSB(dim, variant, attn_drop_rate, drop_rate)
            drop_path = drop_path_rate * index / max(n_blocks - 1, 1)
            self.feats.append(Block(dim, lhsb, CCM(dim, hidden), drop_path))
        self.to_img = nn.Sequential(
            nn.Conv2d(dim, in_chans * self.scale**2, 3, padding=1), nn.PixelShuffle(self.scale)
        )
        if variant != Variant():  # shapes cannot tell every variant, so its weights name it
            text = json.dumps(variant._asdict()).encode()
            self.register_buffer("switches", torch.tensor(list(text), dtype=torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        h, w = x.shape[-2:]
        shallow = self.to_feat(mirror_to_cells(x))
        deep = self.feats(shallow) + shallow
        if self.training:  # the authors' order
            return self.to_img(deep[:, :, :h, :w]).contiguous()
        # Cropping first would show to_img zeros in the middle of a cell, which the published
        # weights never met: they draw a dark line along the right and the bottom.
        image = self.to_img(deep)
        scale = image.shape[-1] // deep.shape[-1]
        return image[:, :, : h * scale, : w * scale].contiguous()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # A variant may start from any weights that fit, and stays the variant that it is.
        state_dict.update(self.named_buffers(prefix[:-1], recurse=False))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def mirror_to_cells(x: Tensor) -> Tensor:
    """Pad right and bottom to whole cells, reflecting as often as a small image needs."""
    x = x.permute(0, 2, 3, 1)
    for axis in (1, 2):
        size = x.shape[axis]
        index = torch.arange((size + CELL - 1) // CELL * CELL, device=x.device)
        last = index.clamp(max=size - 1).max()  # a tensor, so that an export holds for any size
        index = index % (2 * last).clamp(min=1)
        x = x.index_select(axis, last - (index - last).abs())
    return x.permute(0, 3, 1, 2)


def pool(x: Tensor, factor: int) -> Tensor:
    if factor > 4:
        # torch.compile can send a large square window's gradient to the wrong pixel
        # (pytorch#197434). One axis at a time picks the same pixel, even among ties.
        return F.max_pool2d(F.max_pool2d(x, (1, factor)), (factor, 1))
    return x if factor == 1 else F.max_pool2d(x, factor)


def upsample(x: Tensor, factor: int) -> Tensor:
    return x if factor == 1 else F.interpolate(x, scale_factor=float(factor), mode="nearest")


# Inside a fork, join the fork's registry, or else that of the BasicSR which it builds on.
if ".archs." in __name__ and not __name__.startswith("lmlt_arch."):
    for _host in (__name__.partition(".")[0], "basicsr"):
        try:
            _registry = importlib.import_module(f"{_host}.utils.registry").ARCH_REGISTRY
        except ImportError:
            continue
        if "LMLT" not in _registry:
            _registry.register()(LMLT)
        break
