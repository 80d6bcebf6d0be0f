"""A loss that keeps dark lines whole."""

from torch import Tensor, nn

from lmlt_arch.common.registry import register

_MARGIN = 0.1  # without it, whole areas would darken wherever noise leaves their colour in doubt


@register
class InkLoss(nn.Module):
    """The mean amount by which a result is much lighter than its ground truth.

    Where the place of a thin line is uncertain, each pixel is more likely paper than ink, so L1
    alone erases the line. Beside L1, this loss makes missing ink cost more than extra ink.
    """

    needs_unit_range = True

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        return self.loss_weight * ((pred - target).mean(1) - _MARGIN).relu().mean()
