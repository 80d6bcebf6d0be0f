"""The loss with which NAFNet and many challenge entries finish their training."""

from typing import Literal

from torch import Tensor, nn

from lmlt_arch.common.registry import register

_LUMA = (65.481 / 255, 128.553 / 255, 24.966 / 255)  # of BT.601, as in the PSNR of the papers


@register
class PSNRLoss(nn.Module):
    """Minus the mean PSNR of the patches, in dB. The arguments have the names that NAFNet uses."""

    needs_unit_range = True

    def __init__(
        self, loss_weight: float = 1.0, reduction: Literal["mean"] = "mean", toY: bool = False
    ) -> None:
        super().__init__()
        self.loss_weight = loss_weight
        self.on_luma = toY

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        error = pred - target
        if self.on_luma and error.shape[1] == 3:
            error = _LUMA[0] * error[:, 0] + _LUMA[1] * error[:, 1] + _LUMA[2] * error[:, 2]
        return self.loss_weight * 10 * (error.square().flatten(1).mean(1) + 1e-8).log10().mean()
