"""LPIPS and DISTS as losses."""

from torch import Tensor, nn

from lmlt_arch.common.registry import register
from lmlt_arch.metrics.dists import DISTS
from lmlt_arch.metrics.lpips import LPIPS


class _MeanDistance(nn.Module):
    needs_unit_range = True  # a run undoes its `mean` and `std` for such a loss

    def __init__(self, distance: nn.Module, loss_weight: float) -> None:
        super().__init__()
        self.distance = distance
        self.loss_weight = loss_weight

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        return self.loss_weight * self.distance(pred, target).mean()


@register
class LPIPSLoss(_MeanDistance):
    """The default is VGG, which the authors of LPIPS advise for optimization."""

    def __init__(
        self, loss_weight: float = 1.0, net: str = "vgg", backbone: str | None = None
    ) -> None:
        super().__init__(LPIPS(net, backbone), loss_weight)


@register
class DISTSLoss(_MeanDistance):
    def __init__(self, loss_weight: float = 1.0, backbone: str | None = None) -> None:
        super().__init__(DISTS(backbone), loss_weight)
