# SPDX-License-Identifier: MIT
# Copyright (c) 2026 the lmlt-arch contributors
"""ESCANet, which its authors also call ESPANet (https://github.com/seanko29/ESPANet).

Attribute names are the keys of their checkpoints, so they never change. There are two layouts:
`split` is the network of the paper and of the published weights, and `wide` is the larger network
of the published code.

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

POOLING = 8


class Variant(NamedTuple):
    """The switches of the paper's ablations. The defaults are the published network."""

    sem: bool = True
    cem: bool = True
    esab: bool = True
    share_projection: bool = False  # CEM leaves through the convolution that it entered by
    esab_after_norm: bool = False  # not in the paper: there, the norm cannot undo it


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of each pixel."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ESAB(nn.Module):
    """Efficient self-attention block: no parameters, and a cost linear in the pixels.

    Each pixel is damped by its Pearson correlation, over channels, with the image's mean pixel.
    """

    alpha = 0.5

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight(x, x.mean((2, 3), keepdim=True)).to(x.dtype)

    def weight(self, x: Tensor, key: Tensor) -> Tensor:
        """(N, C, H, W) and (N, C, 1, 1) to (N, 1, H, W)."""
        # A standardised vector has length sqrt(C), and is zero, not 0/0, where it was constant.
        query, key = (
            F.layer_norm(t.permute(0, 2, 3, 1), (x.size(1),), eps=1e-12) for t in (x, key)
        )
        correlation = (query * key).mean(-1).unsqueeze(1)
        return (1 - correlation.sigmoid()) ** self.alpha


class ECA(nn.Module):
    """Efficient channel attention: a gate per channel, from the means of its neighbours."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(1, 1, 3, padding=1, bias=False)

    def forward(self, mean: Tensor) -> Tensor:
        """(N, C) to (N, C, 1, 1)."""
        return self.conv(mean[:, None]).sigmoid()[:, 0, :, None, None]


class CoarseGrid(nn.Module):
    """To and from an eighth of the size, by PyTorch's index rules."""

    def pool(self, x: Tensor) -> Tensor:
        h, w = x.shape[-2:]
        rows = max(h // POOLING, 1)
        columns = max(w // POOLING, 1)
        # torch.compile can send a large square window's gradient to the wrong pixel
        # (pytorch#197434). One axis at a time picks the same pixel, even among ties.
        return adaptive_max_pool(adaptive_max_pool(x, (h, columns)), (rows, columns))

    def resize(self, coarse: Tensor, like: Tensor) -> Tensor:
        return F.interpolate(coarse, size=like.shape[-2:], mode="nearest")


class SEM(nn.Module):
    """The spatial module: a coarse branch for context and a fine one for detail."""

    def __init__(self, dim: int, split: bool, variant: Variant) -> None:
        super().__init__()
        self.split = split
        self.esab_after_norm = variant.esab_after_norm
        branch = dim // 2 if split else dim
        self.ccm = nn.Conv2d(dim, 2 * branch, 1)
        self.grid = CoarseGrid()
        self.depthwise = nn.Conv2d(branch, branch, 3, padding=1, groups=branch)
        self.pointwise = nn.Conv2d(branch, branch, 1)
        self.eca_layer = ECA()
        self.esab = ESAB() if variant.esab else nn.Identity()
        self.layernorm = ChannelNorm(dim)
        self.last_pointwise = nn.Conv2d(dim, dim, 1)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.ccm(x)
        coarse, fine = halves(mixed)
        coarse = self.grid.resize(self.pointwise(self.depthwise(self.grid.pool(coarse))), x)
        fine = fine * self.eca_layer(fine.mean((2, 3)))

        y = self.join(coarse, fine)
        y = self.esab(self.layernorm(y)) if self.esab_after_norm else self.layernorm(self.esab(y))
        y = F.gelu(self.last_pointwise(y))
        return y * mixed if self.split else y

    def join(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return concatenate(coarse, fine) if self.split else coarse + fine


class CEM(nn.Module):
    """The channel module: half of the projection is refined, and half passes through."""

    def __init__(self, dim: int, hidden: int, split: bool, variant: Variant) -> None:
        super().__init__()
        self.split = split
        branch = dim // 2 if split else dim
        self.proj = nn.Conv2d(dim, 2 * branch, 1)
        self.path_q = nn.Sequential(
            nn.Conv2d(branch, branch, 3, padding=1, groups=branch),
            nn.Conv2d(branch, hidden, 1),
            nn.Conv2d(hidden, branch, 1),
            nn.GELU(),
        )
        self.proj_out = None if variant.share_projection else nn.Conv2d(dim, dim, 1)

    def forward(self, x: Tensor) -> Tensor:
        q, p = halves(self.proj(x))
        q = self.path_q(q)
        proj_out = self.proj_out or self.proj
        return proj_out(concatenate(q, p)) if self.split else proj_out(q * p) + x


class Block(nn.Module):
    def __init__(self, dim: int, hidden: int, split: bool, norm: bool, variant: Variant) -> None:
        super().__init__()

        def normed(module: nn.Module) -> nn.Module:
            return nn.Sequential(ChannelNorm(dim), module) if norm else module

        self.se_block = normed(SEM(dim, split, variant)) if variant.sem else None
        self.ce_block = normed(CEM(dim, hidden, split, variant)) if variant.cem else None

    def forward(self, x: Tensor) -> Tensor:
        for module in (self.se_block, self.ce_block):
            if module is not None:
                x = x + module(x)
        return x


class ESCANet(nn.Module):
    """Pixels in 0 to 1, from (N, in_chans, H, W) to (N, in_chans, sH, sW).

    The defaults are ESCANet-Base. `scale` is another name for `upscaling_factor`. `down_rate` is in
    the authors' option files and has no effect. Further keywords are the fields of `Variant`.
    """

    def __init__(
        self,
        dim: int = 64,
        n_blocks: int = 12,
        upscaling_factor: int | None = None,
        *,
        scale: int | None = None,
        in_chans: int = 3,
        expand_rate: float = 2.0,
        layer_norm: bool = True,
        layout: str = "split",
        down_rate: Any = None,
        **switches: Any,
    ) -> None:
        super().__init__()
        variant = Variant(**switches)
        self.variant = variant
        factors = {s for s in (upscaling_factor, scale) if s is not None} or {4}
        hidden = int(dim * expand_rate)
        split = layout == "split"
        if len(factors) > 1:
            raise ValueError(f"scale is {scale} but upscaling_factor is {upscaling_factor}")
        if min(dim, n_blocks, hidden, in_chans, *factors) < 1:
            raise ValueError("dim, n_blocks, expand_rate, in_chans and the scale must be positive")
        if layout not in ("split", "wide"):
            raise ValueError(f"layout must be split or wide, not {layout!r}")
        if split and dim % 2:
            raise ValueError(f"the split layout needs an even dim, not {dim}")
        if variant.share_projection and not split:
            raise ValueError("share_projection needs the split layout")
        if not (variant.sem or variant.cem):
            raise ValueError("sem and cem cannot both be false")
        self.scale = self.upscaling_factor = factors.pop()
        self.layout = layout
        self.layer_norm = layer_norm

        self.head = nn.Conv2d(in_chans, dim, 3, padding=1)
        self.unimix = nn.Sequential(
            *(Block(dim, hidden, split, layer_norm, variant) for _ in range(n_blocks))
        )
        self.tail = nn.Sequential(
            nn.Conv2d(dim, in_chans * self.scale**2, 3, padding=1), nn.PixelShuffle(self.scale)
        )
        if variant != Variant():  # shapes cannot tell every variant, so its weights name it
            text = json.dumps(variant._asdict()).encode()
            self.register_buffer("switches", torch.tensor(list(text), dtype=torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        shallow = self.head(x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2))
        return self.tail(self.unimix(shallow) + shallow).contiguous()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # A variant may start from any weights that fit, and stays the variant that it is.
        state_dict.update(self.named_buffers(prefix[:-1], recurse=False))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def adaptive_max_pool(x: Tensor, size: tuple[int, int]) -> Tensor:
    # On Apple GPUs, torch takes the wrong windows unless the sizes divide (pytorch#190064).
    if x.device.type == "mps" and (x.shape[2] % size[0] or x.shape[3] % size[1]):
        return F.adaptive_max_pool2d(x.cpu(), size).to(x.device)
    return F.adaptive_max_pool2d(x, size)


# Both work on the last axis, so that gradients stay channels-last too.
def halves(x: Tensor) -> list[Tensor]:
    return [half.permute(0, 3, 1, 2) for half in x.permute(0, 2, 3, 1).chunk(2, dim=-1)]


def concatenate(*parts: Tensor) -> Tensor:
    return torch.cat([part.permute(0, 2, 3, 1) for part in parts], dim=-1).permute(0, 3, 1, 2)


# Inside a fork, join the fork's registry, or else that of the BasicSR which it builds on.
if ".archs." in __name__ and not __name__.startswith("lmlt_arch."):
    for _host in (__name__.partition(".")[0], "basicsr"):
        try:
            _registry = importlib.import_module(f"{_host}.utils.registry").ARCH_REGISTRY
        except ImportError:
            continue
        if "ESCANet" not in _registry:
            _registry.register()(ESCANet)
        break
