"""A perceptual distance that needs only ResNet-18, a small download. Lower is better."""

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from lmlt_arch.common.registry import register
from lmlt_arch.engine.cpu.training import FrozenConv
from lmlt_arch.images.raster import Pixels
from lmlt_arch.metrics.arrays import distance_between
from lmlt_arch.metrics.backbones import ImageNetModule, pretrained

Features = list[Tensor]  # the normalised image, and then its features at strides 2, 4, 8 and 16
BACKBONE = "resnet18"
_SHIFTS = 8


class ResNetFeatures(ImageNetModule):
    """Its weights are unsaved buffers, so no optimizer or checkpoint takes them in."""

    def __init__(self, place: str | None) -> None:
        super().__init__()
        net = pretrained(BACKBONE, place).eval()
        stem = nn.Sequential(net.conv1, net.bn1, net.relu)
        first = nn.Sequential(net.maxpool, net.layer1)
        self.stages = nn.ModuleList([stem, first, net.layer2, net.layer3])
        for parent in list(self.stages.modules()):
            children = list(parent.named_children())
            for (name, conv), (after, norm) in zip(children, children[1:], strict=False):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(parent, name, FrozenConv(fuse_conv_bn_eval(conv, norm)))
                    setattr(parent, after, nn.Identity())

    def forward(self, *batches: Tensor, shifted: bool = True) -> list[Features]:
        """Takes batches of one shape, in 0 to 1. It lays the patches of each side by side.

        The random shift keeps a generator from fitting a grid to the strides. The wide image
        suits the CPU kernel, whose rows are 64 pixels long.
        """
        shift = torch.randint(_SHIFTS, (2,)).tolist() if shifted else [0, 0]
        results = []
        for batch in batches:
            wide = self.normalize(torch.cat(batch.split(1), 3).roll(shift, (2, 3)))
            features = [wide.contiguous(memory_format=torch.channels_last)]
            for stage in self.stages:
                features.append(stage(features[-1]))
            results.append(features)
        return results


def cosine_distance(first: Features, second: Features) -> Tensor:
    cosines = []
    for x, y in zip(first[1:], second[1:], strict=True):
        x, y = (each.float().permute(0, 2, 3, 1).flatten(0, 2) for each in (x, y))
        lengths = x.norm(dim=1) * y.norm(dim=1) + 1e-6
        cosines.append(((x * y).sum(1) / lengths).mean())
    return 1 - torch.stack(cosines).mean()


class _Distance(nn.Module):
    def __init__(self, backbone: str | None) -> None:
        super().__init__()
        self.features = ResNetFeatures(backbone)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return cosine_distance(*self.features(x, y, shifted=False))


@register
def calculate_resnet_distance(
    img: Pixels,
    img2: Pixels,
    crop_border: int = 0,
    backbone: str | None = None,
    device: str = "cpu",
) -> float:
    return distance_between(img, img2, crop_border, device, _Distance, backbone)


vars(calculate_resnet_distance)["backbone_name"] = BACKBONE  # a resumed run compares its weights
