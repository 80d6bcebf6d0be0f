import pytest
import torch

from lmlt_arch.losses.artefact_losses import FalseColourLoss, LocalMeanLoss

RED = torch.tensor([1.0, 0, 0]).view(3, 1, 1)


def test_false_colour_is_the_colour_that_the_ground_truth_lacks():
    loss = FalseColourLoss(2.0)
    ink = torch.rand(2, 1, 32, 32)
    flat = torch.zeros(2, 3, 32, 32)
    grey = ink.expand(-1, 3, -1, -1)
    colourful = torch.rand(2, 3, 32, 32)
    corner = flat.clone()
    corner[:, 0, :4, :4] = 0.1
    assert float(loss(corner, flat)) == pytest.approx(0.2)
    assert float(loss(grey + 0.3 * RED, grey)) == pytest.approx(2 * 0.2, abs=0.002)
    for result, gt in ((grey.flip(3), grey), ((ink * RED).flip(3), ink * RED), (flat, colourful)):
        assert float(loss(result, gt)) < 0.002


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_the_local_mean_sees_a_tint_and_a_grid_but_no_texture(scale):
    loss = LocalMeanLoss(scale, 2.0)
    gt = torch.rand(2, 3, 20 * scale, 16 * scale)
    grid = torch.randn(scale, scale).sign().repeat(20, 16)
    for error in (0.1, 0.1 * grid):
        assert float(loss(gt + error, gt)) == pytest.approx(0.2, abs=1e-5)
    assert float(loss(gt + 0.1 * torch.randn_like(gt).sign(), gt)) < 0.03
