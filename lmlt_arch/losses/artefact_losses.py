"""Losses for artefacts that are plain to see, and too small for a mean error to notice."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.common.registry import register

_SPREAD = 1.5 / 255  # where the ground truth varies less than this, its colour counts as constant
_WORST_PIXELS = 16
_WINDOW = 8


@register
class FalseColourLoss(nn.Module):
    """The worst errors of a patch, in the directions of colour that its ground truth lacks.

    That is any error on a flat colour, any tint on grey, and any third colour on coloured text.
    A colour photo varies in every direction, so it adds little.
    """

    needs_unit_range = True

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        pred = pred.flatten(2)
        target = target.flatten(2)
        centred = (target - target.mean(2, keepdim=True)).double() / _SPREAD
        covariance = centred @ centred.mT / centred.shape[2]
        identity = torch.eye(target.shape[1], device=target.device)
        # This keeps a direction without variance, and all but removes the others.
        lacking = torch.linalg.inv_ex(covariance + identity).inverse.to(pred.dtype)
        errors = (lacking @ (pred - target)).abs().flatten(1)
        return self.loss_weight * errors.topk(min(_WORST_PIXELS, errors.shape[1])).values.mean()


@register
class LocalMeanLoss(nn.Module):
    """The mean error over 8x8 input pixels, for each position within an input pixel.

    It sees tints, blotches and the grid of a pixel shuffle, which perceptual losses let through.
    Texture averages out.
    """

    def __init__(self, scale: int, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.scale = scale
        self.loss_weight = loss_weight

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        phases = F.pixel_unshuffle(pred - target, self.scale)
        return self.loss_weight * F.avg_pool2d(phases, _WINDOW, ceil_mode=True).abs().mean()
