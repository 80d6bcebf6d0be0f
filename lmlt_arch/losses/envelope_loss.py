"""A loss for the contrast of lines, wherever exactly they may lie."""

from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.common.registry import register

_STRIDE = 3  # it shares no factor with the usual scales, so no grid can fit it


@register
class EnvelopeLoss(nn.Module):
    """The error of the darkest and of the brightest value in each small window.

    Where the place of a line is uncertain, a pixel loss prefers a pale, wide one, or a gap. This
    loss asks for the full ink somewhere nearby. It also sees halos, and grain on a flat colour.
    """

    def __init__(self, window: int = 5, loss_weight: float = 1.0) -> None:
        super().__init__()
        if window < _STRIDE:
            raise ValueError(f"window must be at least {_STRIDE}")
        self.window = window
        self.loss_weight = loss_weight

    def _peaks(self, images: Tensor) -> Tensor:
        return F.max_pool2d(images, self.window, _STRIDE, self.window // 2, ceil_mode=True)

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        brightest = F.l1_loss(self._peaks(pred), self._peaks(target))
        darkest = F.l1_loss(self._peaks(-pred), self._peaks(-target))
        return self.loss_weight * (brightest + darkest) / 2
