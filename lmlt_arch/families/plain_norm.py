"""The norm of the plain networks, built from its steps as the authors build it."""

from typing import cast

from torch import Tensor, nn


def norm(layer: nn.Module, x: Tensor) -> Tensor:
    affine = cast(nn.LayerNorm, layer)
    centred = x - x.mean(1, keepdim=True)
    x = centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()
    return affine.weight[:, None, None] * x + affine.bias[:, None, None]
