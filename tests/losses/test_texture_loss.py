import math

import pytest
import torch

from lmlt_arch.losses.texture_loss import TextureLoss


@pytest.mark.parametrize("shape", [(2, 3, 96, 80), (1, 1, 64, 101)])
def test_other_grain_of_the_same_kind_beats_none_and_a_grid(shape):
    loss = TextureLoss(2.0)
    grain, other = 0.1 * torch.randn(2, *shape)
    grid = 0.2 * (torch.arange(shape[-1]) % 2).expand(shape)
    assert loss(grain + 0.3, grain) < 1e-4
    assert loss(2 * grain, grain).item() == pytest.approx(2 * math.log(2), rel=0.02)
    assert 4 * loss(other, grain) < min(loss(0 * grain, grain), loss(grid, grain))


def test_a_flat_patch_of_one_block_has_a_finite_gradient():
    flat = torch.zeros(1, 3, 8, 8, requires_grad=True)
    TextureLoss()(flat, torch.rand(1, 3, 8, 8)).backward()
    assert flat.grad.isfinite().all()
