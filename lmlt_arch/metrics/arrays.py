"""Applies metrics of tensors, such as networks, to the arrays that BasicSR's metrics get."""

import functools
from collections.abc import Callable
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


@torch.no_grad()
def on_tensors(
    metric: Callable[..., Any], device: torch.device, arguments: dict[str, Any], **images: Pixels
) -> Any:
    """Calls one of BasicSR's `_pt` metrics, which take batches of RGB in 0 to 1."""
    batches = {name: _as_batch(image).to(device) for name, image in images.items()}
    if batches["img"].shape[1] == 1 and "test_y_channel" in arguments:  # it would fail on grey
        arguments = arguments | {"test_y_channel": False}
    return metric(**batches, **arguments)


@functools.cache
def _network(kind: type, arguments: tuple[Any, ...], device: str) -> nn.Module:
    return kind(*arguments).to(device)


def _as_batch(image: Pixels, border: int = 0) -> Tensor:
    height, width = image.shape[:2]
    rgb = np.atleast_3d(image)[border : height - border, border : width - border, ::-1]
    return torch.from_numpy(rgb.astype(np.float32) / 255).permute(2, 0, 1)[None]
