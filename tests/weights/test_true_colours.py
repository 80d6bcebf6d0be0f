"""Our weights for photos and drawings invent no colour."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor, ImageDraw

import lmlt_arch
from lmlt_arch.weights.names import DRAWING, MOVING_DETAIL, PHOTO

WEIGHTS = [
    *itertools.product(PHOTO.values(), (0, MOVING_DETAIL, 1)),
    *((name, None) for name in DRAWING.values()),
]


@pytest.fixture(params=WEIGHTS, ids=str)
def raw(request):
    """The network alone, since `upscale` would keep a grey image grey in any case."""
    name, detail = request.param
    model = lmlt_arch.load(name, detail=detail)

    def run(pixels):
        result = model(torch.tensor(np.array(pixels)).permute(2, 0, 1)[None] / 255)
        return (result[0].permute(1, 2, 0).clamp(0, 1) * 255).round().numpy()

    return run


@pytest.mark.slow
def test_a_flat_colour_stays_within_two_levels(raw):
    chance = np.random.default_rng(0)
    for colour in (
        *itertools.product((0, 12, 128, 243, 255), repeat=3),
        *chance.integers(256, size=(9, 3)),
    ):
        flat = np.full((*chance.integers(16, 80, 2), 3), colour, np.uint8)
        assert np.abs(raw(flat) - colour).max() <= 2, (colour, flat.shape)


def test_a_checkerboard_gains_no_colour(raw):
    for cell in (1, 2, 3, 4, 8):
        board = (np.indices((48, 48)) // cell).sum(0) % 2 * 255
        assert np.ptp(raw(np.dstack([board] * 3)), axis=2).mean() < 2, cell


def test_coloured_text_gains_no_other_hue(raw):
    for ink, paper in itertools.product(("red", "lime", "blue", "magenta"), ("white", "black")):
        page = Image.new("RGB", (120, 40), paper)
        ImageDraw.Draw(page).text((2, 2), "Quick brown foxes\njump 1234 times", ink, font_size=13)
        astray = np.cross(ImageColor.getrgb(ink), (1, 1, 1))  # from all shades and tints of the ink
        assert np.abs(raw(page) @ astray).mean() / np.linalg.norm(astray) < 2, (ink, paper)
