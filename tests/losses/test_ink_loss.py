import pytest
import torch
from torch.nn import functional as F

from lmlt_arch.losses.ink_loss import InkLoss

PAPER = torch.ones(1, 3, 24, 24)


def line(*columns):
    page = PAPER.clone()
    page[..., columns] = 0
    return page


def test_only_missing_ink_costs_and_not_a_slight_error():
    loss = InkLoss(2)
    assert loss(PAPER, line(10)).item() == pytest.approx(2 * 0.9 / 24)
    assert loss(line(10), PAPER) == 0 == loss(PAPER, PAPER - 0.05)


def test_a_line_in_one_of_three_places_is_drawn_where_l1_would_erase_it():
    gt = torch.cat([line(9), line(10), line(11)])
    erased, drawn = (each.expand_as(gt) for each in (PAPER, line(9, 10, 11)))
    ink = InkLoss(1.5)
    assert F.l1_loss(erased, gt) < F.l1_loss(drawn, gt)
    assert F.l1_loss(erased, gt) + ink(erased, gt) > F.l1_loss(drawn, gt) + ink(drawn, gt)
