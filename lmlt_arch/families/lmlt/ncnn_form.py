"""LMLT in layers that ncnn has: one image, no tensor above rank 4, and no lookup by index.

All but the two flips of the input also have Vulkan shaders. ncnn's MatMul has none.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.archs.lmlt_arch import CELL, LMLT, WINDOW, WindowAttention

PIXELS = WINDOW**2


class SlicingLMLT(LMLT):
    """Pads its input with slices, whose ends ncnn computes from the input's size."""

    def forward(self, x: Tensor) -> Tensor:
        shallow = self.to_feat(_mirror_rows(_mirror_rows(x).transpose(2, 3)).transpose(2, 3))
        image = self.to_img(self.feats(shallow) + shallow)
        return image[:, :, : x.size(2) * self.scale, : x.size(3) * self.scale]


def _mirror_rows(x: Tensor) -> Tensor:
    rows: Any = x.size(2)  # a tensor, since this runs only under torch.jit.trace
    padded = (rows + CELL - 1) // CELL * CELL
    # A mirror skips the edge row, unless it is the only one. No slice may be empty.
    start = torch.min(rows - 1, torch.tensor(1))
    period = torch.cat([x.flip(2)[:, :, start:], x[:, :, start:]], 2)[:, :, : padded - rows + 1]
    return torch.cat([x, period.repeat(1, 1, CELL // 2, 1)], 2)[:, :, :padded]


class UnshuffledAttention(WindowAttention):
    """Cuts the windows with a pixel unshuffle, which turns each of them into one pixel."""

    def forward(self, x: Tensor) -> Tensor:
        d = self.proj.in_features // self.heads
        parts = F.pixel_unshuffle(_pointwise(self.qkv, x), WINDOW).chunk(3 * self.heads, 1)
        heads = []
        for head in range(self.heads):
            q, k, v = (
                part.reshape(1, d, PIXELS, -1).permute(0, 3, 2, 1)  # (1, windows, 64, d)
                for part in parts[head :: self.heads]
            )
            out = F.scaled_dot_product_attention(q, k, v, self._position_bias(head))
            heads.append(out.permute(0, 3, 2, 1).reshape(1, d * PIXELS, *parts[0].shape[2:]))
        out = torch.cat(heads, 1)
        if self.position == "lepe":
            out = out + self._lepe(torch.cat(parts[2 * self.heads :], 1))
        return _pointwise(self.proj, F.pixel_shuffle(out, WINDOW))

    def _position_bias(self, head: int) -> Tensor | None:
        if self.position != "rpe":
            return None
        row = torch.arange(PIXELS) // WINDOW
        column = torch.arange(PIXELS) % WINDOW
        down = row[:, None] - row
        across = column[:, None] - column
        return self.relative_bias[head, down + WINDOW - 1, across + WINDOW - 1]

    def _lepe(self, v: Tensor) -> Tensor:
        """On one window, each channel's 3x3 kernel is a 64x64 matrix. pnnx folds it to a weight."""
        impulses = torch.eye(PIXELS).view(PIXELS, 1, WINDOW, WINDOW)
        matrices = F.conv2d(impulses, self.get_v.weight, padding=1).permute(1, 2, 3, 0)
        bias = cast(Tensor, self.get_v.bias).repeat_interleave(PIXELS)
        return F.conv2d(v, matrices.reshape(-1, PIXELS, 1, 1), bias, groups=self.get_v.groups)


def _pointwise(layer: nn.Linear, x: Tensor) -> Tensor:
    return F.conv2d(x, layer.weight[:, :, None, None], layer.bias)
