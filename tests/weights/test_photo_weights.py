"""What docs/weights.md promises of the photo weights' results."""

import io
import itertools

import cv2
import numpy as np
import pytest
import torch
from basicsr.metrics import calculate_psnr
from helpers import pixels_of
from PIL import Image, ImageColor, ImageDraw

import lmlt_arch
from lmlt_arch.weights.names import MOVING_DETAIL, PHOTO, SHARP

# Blur in pixels of the input, noise in levels, a format and its quality.
CLEAN = (0, 0)
JPEG = (0, 0, "JPEG", 65)
BLURRED = [(0.5, 0, "JPEG", 85), (0.75, 5, "JPEG", 60)]
UNBLURRED = [CLEAN, JPEG, (0, 7), (0, 4, "JPEG", 80), (0, 0, "WEBP", 65)]


@pytest.fixture(params=itertools.product(PHOTO, (0, MOVING_DETAIL, 1)), ids=str)
def raw(request):
    """The network alone, since `upscale` would keep a grey image grey in any case."""
    scale, detail = request.param
    model = lmlt_arch.load(PHOTO[scale], detail=detail)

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


def set14(benchmarks, scale, conditions):
    """Yields each ground truth and its inputs, which the training set's code has no part in."""
    chance = np.random.default_rng(0)
    for file in sorted((benchmarks / "Set14/HR").iterdir()):
        gt = np.array(Image.open(file).convert("RGB"))
        gt = gt[: len(gt) // scale * scale, : gt.shape[1] // scale * scale]
        yield gt, [degraded(gt, scale, chance, *condition) for condition in conditions]


def degraded(gt, scale, chance, blur, noise, kind=None, quality=None):
    image = Image.fromarray(cv2.GaussianBlur(gt, (0, 0), blur * scale) if blur else gt)
    image = image.resize([side // scale for side in image.size], Image.Resampling.BICUBIC)
    pixels = chance.normal(np.array(image), noise).round().clip(0, 255).astype(np.uint8)
    if kind:
        Image.fromarray(pixels).save(file := io.BytesIO(), kind, quality=quality)
    return pixels_of(file).copy() if kind else pixels


def psnr(result, gt, scale):
    return calculate_psnr(result[..., ::-1], gt[..., ::-1], scale, test_y_channel=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "stated"),
    [
        (2, [33.26, 30.14, 31.60, 30.82, 30.73, 29.41, 27.01]),
        (4, [28.42, 26.24, 27.48, 26.80, 26.92, 26.19, 24.33]),
    ],
)
def test_the_faithful_weights_score_as_the_manual_says(scale, stated, benchmarks):
    model = lmlt_arch.load(PHOTO[scale])
    scores = [
        [psnr(lmlt_arch.upscale(x, model), gt, scale) for x in inputs]
        for gt, inputs in set14(benchmarks, scale, UNBLURRED + BLURRED)
    ]
    assert np.mean(scores, axis=0) == pytest.approx(stated, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "stated"), [(2, 29.41), (4, 25.46)])
def test_the_sharp_weights_score_as_the_manual_says(scale, stated, benchmarks):
    """LPIPS needs AlexNet, which is a download, so the strength of fine detail stands in for it."""

    def fine_detail(pixels):
        return np.abs(cv2.Laplacian(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.CV_32F)).mean()

    models = [lmlt_arch.load(names[scale]) for names in (SHARP, PHOTO)]
    scores = []
    gains = []
    for gt, inputs in set14(benchmarks, scale, [CLEAN, JPEG, *BLURRED]):
        for x in inputs:
            sharp, faithful = (lmlt_arch.upscale(x, model) for model in models)
            scores.append(psnr(sharp, gt, scale))
            gains.append(fine_detail(sharp) / fine_detail(faithful))
    assert np.mean(scores) == pytest.approx(stated, abs=0.015) and np.mean(gains) > 1.3
