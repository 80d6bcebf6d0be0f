"""LPIPS, version 0.1 (Zhang et al., CVPR 2018). Lower is better."""

from typing import Literal

import torch
from torch import Tensor, nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.registry import register
from lmlt_arch.images.raster import Pixels
from lmlt_arch.metrics.arrays import distance_between
from lmlt_arch.metrics.backbones import LPIPS_BACKBONES, Backbone, learned_weights


class LPIPS(nn.Module):
    """Returns the distance of each pair in two batches of images in 0 to 1."""

    def __init__(self, net: str, backbone: str | None) -> None:
        super().__init__()
        if net not in LPIPS_BACKBONES:
            raise UserError(f"net: LPIPS takes alex or vgg, not {net}.")
        self.backbone = Backbone(LPIPS_BACKBONES[net], backbone)
        learned = learned_weights("lpips", f"weights/v0.1/{net}.pth")
        self.weights = nn.ParameterList(learned[f"lin{i}.model.1.weight"] for i in range(5))
        self.requires_grad_(False)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        x = self.backbone.normalize(x)
        y = self.backbone.normalize(y)
        distances = []
        for stage, weight in zip(self.backbone.stages, self.weights, strict=True):
            x = stage(x)
            y = stage(y)
            gap = (_unit(x) - _unit(y)).square().mean((2, 3), keepdim=True)
            distances.append((weight * gap).sum((1, 2, 3)))
        return torch.stack(distances).sum(0)


def _unit(features: Tensor) -> Tensor:
    """Scales the features of each pixel to length 1. The gradient stays finite at length 0."""
    return features * (features.square().sum(1, keepdim=True) + 1e-20).rsqrt()


@register
def calculate_lpips(
    img: Pixels,
    img2: Pixels,
    crop_border: int = 0,
    net: str = "alex",
    backbone: str | None = None,
    test_y_channel: Literal[False] = False,
    device: str = "cpu",
) -> float:
    return distance_between(img, img2, crop_border, device, LPIPS, net, backbone)
