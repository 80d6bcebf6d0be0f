"""One minus SSIM, and one minus MS-SSIM, averaged over the channels."""

from torch import Tensor, nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.registry import register


@register
class SSIMLoss(nn.Module):
    needs_unit_range = True
    halvings = 0

    def __init__(self, loss_weight: float = 1.0, window_size: int = 11) -> None:
        from pytorch_msssim import ms_ssim, ssim  # every run imports this file

        super().__init__()
        if window_size < 3 or window_size % 2 == 0:
            raise ValueError(f"window_size must be odd and at least 3, not {window_size}")
        self.loss_weight = loss_weight
        self.window_size = window_size
        self.similarity = ms_ssim if self.halvings else ssim

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        side = (self.window_size - 1) * 2**self.halvings
        if min(pred.shape[-2:]) <= side:
            raise UserError(
                f"{type(self).__name__} needs patches of more than {side} pixels a side. "
                f"Raise gt_size, or lower the loss's window_size from {self.window_size}."
            )
        similarity = self.similarity(pred, target, data_range=1, win_size=self.window_size)
        return self.loss_weight * (1 - similarity)


@register
class MSSSIMLoss(SSIMLoss):
    halvings = 4
