"""A loss for the strength of fine texture, wherever its grains may lie."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.common.registry import register

_SIDE = 8
_STRIDE = 3  # it shares no factor with the usual scales, so no grid can fit it
_FLOOR = (1 / 255) ** 2  # fainter texture does not show


@register
class TextureLoss(nn.Module):
    """The log ratio of two images' local energies, at each frequency of an 8x8 DCT.

    Other losses favour a smooth result where the exact texture cannot be known. This one asks for
    as much texture as the ground truth has, with the same spectrum.
    """

    needs_unit_range = True
    filters: Tensor

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight
        steps = torch.arange(_SIDE)
        waves = F.normalize(torch.cos(torch.pi / _SIDE * steps[:, None] * (steps + 0.5)))
        filters = torch.kron(waves, waves).view(-1, 1, _SIDE, _SIDE)
        self.register_buffer("filters", filters[1:], persistent=False)  # without the mean

    def _log_amplitudes(self, images: Tensor) -> Tensor:
        energies = F.conv2d(images.mean(1, keepdim=True), self.filters, stride=_STRIDE).square()
        return (F.avg_pool2d(energies, 3, ceil_mode=True) + _FLOOR).log() / 2

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        return self.loss_weight * F.l1_loss(
            self._log_amplitudes(pred), self._log_amplitudes(target)
        )
