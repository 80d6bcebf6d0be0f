"""A loss that follows PSNR on the Y channel."""

from torch import Tensor, nn

from lmlt_arch.common.registry import register


@register
class LumaRMSELoss(nn.Module):
    """Each patch's root mean square error, mostly of its luma: what PSNR on Y measures."""

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        error = pred - target
        luma = error
        if error.shape[1] == 3:
            luma = (0.299 * error[:, 0] + 0.587 * error[:, 1] + 0.114 * error[:, 2])[:, None]
        squares = luma.square() + 0.1 * (error - luma).square()
        return self.loss_weight * (squares.flatten(1).mean(1) + 1e-6).sqrt().mean()
