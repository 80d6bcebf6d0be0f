# SPDX-License-Identifier: MIT
# Copyright (c) 2026 the lmlt-arch contributors
"""The frequency loss of both training recipes. `basicsr install` copies it into forks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.common.registry import register


@register
class FFTLoss(nn.Module):
    """L1 distance between the real and imaginary parts of two unnormalized 2-D spectra."""

    def __init__(self, loss_weight: float = 1.0, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in ("none", "mean", "sum"):
            raise ValueError(f"reduction must be none, mean or sum, not {reduction!r}")
        self.loss_weight = loss_weight
        self.reduction = reduction

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        # One transform serves, as it is linear. Half precision would overflow in it.
        dtype = torch.promote_types(pred.dtype, torch.float32)
        gap = torch.view_as_real(torch.fft.rfft2(pred.to(dtype) - target.to(dtype)))
        return self.loss_weight * F.l1_loss(gap, torch.zeros_like(gap), reduction=self.reduction)
