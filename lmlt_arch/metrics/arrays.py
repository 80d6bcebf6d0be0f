"""Applies a metric that is a network to the arrays that BasicSR's metrics get."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmlt_arch.engine.devices import arithmetic
from lmlt_arch.images.raster import Pixels


@torch.no_grad()
def distance_between(
    img: Pixels, img2: Pixels, crop_border: int, device: str, kind: type, *arguments: Any
) -> float:
    """The images are BGR or grey, in 0 to 255. The network is `kind(*arguments)`, built once."""
    x, y = (_as_batch(image, crop_border).to(device) for image in (img, img2))
    with arithmetic(x.device, "float32"):  # TF32 would move the score in its fourth digit
        return float(_network(kind, arguments, device)(x, y))


@functools.cache
def _network(kind: type, arguments: tuple[Any, ...], device: str) -> nn.Module:
    return kind(*arguments).to(device)


def _as_batch(image: Pixels, border: int) -> Tensor:
    height, width = image.shape[:2]
    rgb = np.atleast_3d(image)[border : height - border, border : width - border, ::-1]
    return torch.from_numpy(rgb.astype(np.float32) / 255).permute(2, 0, 1)[None]
