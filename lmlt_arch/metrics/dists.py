"""DISTS (Ding et al., TPAMI 2022), at the image's own size. Lower is better."""

from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.common.registry import register
from lmlt_arch.images.raster import Pixels
from lmlt_arch.metrics.arrays import distance_between
from lmlt_arch.metrics.backbones import Backbone, learned_weights

EPSILON = 1e-6


class DISTS(nn.Module):
    """Returns the distance of each pair in two batches of images in 0 to 1."""

    weights: Tensor

    def __init__(self, backbone: str | None) -> None:
        super().__init__()
        self.backbone = Backbone("vgg16", backbone)
        for stage in list(self.backbone.stages)[1:]:
            cast(nn.Sequential, stage)[0] = L2Pool()
        learned = learned_weights("DISTS_pytorch", "weights.pt")
        weights = torch.stack([learned[key].detach().flatten() for key in ("alpha", "beta")])
        self.register_buffer("weights", weights / weights.sum())

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        similarities = [_similarities(x, y).expand(-1, -1, 3)]
        x = self.backbone.normalize(x)
        y = self.backbone.normalize(y)
        for stage in self.backbone.stages:
            x = stage(x)
            y = stage(y)
            similarities.append(_similarities(x, y))
        return 1 - (torch.cat(similarities, 2) * self.weights).sum((1, 2))


class L2Pool(nn.Module):
    """Halves the size, by the root mean square under a 3x3 Hann window."""

    window: Tensor

    def __init__(self) -> None:
        super().__init__()
        taps = torch.tensor([0.25, 0.5, 0.25])
        self.register_buffer("window", taps.outer(taps))

    def forward(self, x: Tensor) -> Tensor:
        window = self.window.expand(x.shape[1], 1, 3, 3)
        return (F.conv2d(x.square(), window, None, 2, 1, groups=x.shape[1]) + 1e-12).sqrt()


def _similarities(x: Tensor, y: Tensor) -> Tensor:
    """Returns how alike each channel is in texture and in structure, as (N, 2, C)."""
    x = x.flatten(2)
    y = y.flatten(2)
    mean_x = x.mean(2)
    mean_y = y.mean(2)
    x = x - mean_x[..., None]
    y = y - mean_y[..., None]
    texture = (2 * mean_x * mean_y + EPSILON) / (mean_x.square() + mean_y.square() + EPSILON)
    variances = x.square().mean(2) + y.square().mean(2)
    structure = (2 * (x * y).mean(2) + EPSILON) / (variances + EPSILON)
    return torch.stack([texture, structure], 1)


@register
def calculate_dists(
    img: Pixels,
    img2: Pixels,
    crop_border: int = 0,
    backbone: str | None = None,
    test_y_channel: Literal[False] = False,
    device: str = "cpu",
) -> float:
    return distance_between(img, img2, crop_border, device, DISTS, backbone)
