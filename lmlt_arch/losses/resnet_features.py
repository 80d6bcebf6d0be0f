"""A perceptual loss and a discriminator that share the features of one frozen ResNet-18.

On those features a small discriminator learns within hundreds of iterations (Sauer et al., 2021),
and ResNet-18 takes an eighth of VGG-16's multiply-adds.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import spectral_norm

from lmlt_arch.common.registry import register
from lmlt_arch.metrics.resnet_distance import BACKBONE, Features, ResNetFeatures, cosine_distance

_SPREADS = (0.25, 0.3, 0.5, 0.26, 0.18)  # about the standard deviation of what each head gets


@register
class ResNetFeatureLoss(nn.Module):
    """The mean cosine distance between the features of two images."""

    needs_unit_range = True
    backbone_name = BACKBONE  # a resumed run compares its weights

    def __init__(self, loss_weight: float = 1.0, backbone: str | None = None) -> None:
        super().__init__()
        self.features = ResNetFeatures(backbone)
        self.loss_weight = loss_weight

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        return self.between(*self.features(pred, target))

    def between(self, pred: Features, target: Features) -> Tensor:
        return self.loss_weight * cosine_distance(pred, target)


class ResNetFeatureDiscriminator(nn.Module):
    """One small head judges the image's fine detail, and one each stage of its features."""

    backbone_name = BACKBONE

    def __init__(self, backbone: str | None = None) -> None:
        super().__init__()
        self.features = ResNetFeatures(backbone)
        self.heads = nn.ModuleList(  # each layer is (outputs, kernel, stride, padding)
            [
                _head(3, (32, 4, 2, 1), (32, 4, 2, 1), (48, 4, 2, 1)),
                _head(64, (32, 2, 2, 0), (32, 3, 2, 1)),
                _head(64, (48, 2, 2, 0), (48, 3, 2, 1)),
                _head(128, (64, 1, 1, 0), (64, 3, 1, 1)),
                _head(256, (64, 1, 1, 0), (64, 3, 1, 1)),
            ]
        )

    def forward(self, judged: Tensor | Features) -> Tensor:
        """Takes images, or their `features`. It returns one map of logits for each head."""
        image, *features = self.features(judged)[0] if isinstance(judged, Tensor) else judged
        coarse = F.interpolate(F.avg_pool2d(image, 4), image.shape[2:], mode="bilinear")
        judged = [image - coarse, *features]
        logits = [head(x) / s for head, x, s in zip(self.heads, judged, _SPREADS, strict=True)]
        return torch.cat([F.interpolate(each, logits[0].shape[2:]) for each in logits], 1)


def _head(channels: int, *layers: tuple[int, int, int, int]) -> nn.Module:
    head = nn.Sequential()
    for outputs, kernel, stride, padding in layers:
        head.append(spectral_norm(nn.Conv2d(channels, outputs, kernel, stride, padding)))
        head.append(nn.LeakyReLU(0.2, inplace=True))
        channels = outputs
    return head.append(nn.Conv2d(channels, 1, 1))
