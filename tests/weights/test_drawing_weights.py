"""What docs/weights.md promises of the drawing weights, on a cartoon that they have not seen."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw
from weights.degrading import degraded, psnr

import lmlt_arch
from lmlt_arch.weights.names import DRAWING, PHOTO, SHARP

SIDE = 64  # of the input
ANTIALIASING = 4
ALIASED = (0, 0, "JPEG", 30, Image.Resampling.NEAREST)
NOISY = (0, 4, "JPEG", 85)

pytestmark = pytest.mark.parametrize("scale", DRAWING)


def cartoon(scale):
    """Overlapping ellipses of flat colour, whose outlines are about a pixel of the input wide."""
    chance = np.random.default_rng(0)
    side = SIDE * scale * ANTIALIASING
    image = Image.new("RGB", (side, side), "ivory")
    for _ in range(7):
        centre = chance.uniform(0, side, 2)
        radii = chance.uniform(0.15, 0.4, 2) * side
        colour = tuple(chance.integers(120, 256, 3).tolist())
        box = [*(centre - radii), *(centre + radii)]
        ImageDraw.Draw(image).ellipse(box, colour, "black", width=scale * ANTIALIASING)
    return np.array(image.reduce(ANTIALIASING))


def restored(scale, *names):
    """Returns the cartoon, and what each of the weights makes of an aliased JPEG file of it."""
    gt = cartoon(scale)
    pixels = degraded(gt, scale, np.random.default_rng(0), *ALIASED)
    return gt, *(lmlt_arch.upscale(pixels, each[scale]) for each in names)


def test_they_restore_a_cartoon_better_than_either_photo_weights(scale):
    gt, drawing, *others = restored(scale, DRAWING, SHARP, PHOTO)
    assert psnr(drawing, gt, scale) > max(psnr(other, gt, scale) for other in others) + 1


def test_lines_stay_unbroken(scale):
    gt, drawing = restored(scale, DRAWING)
    ink = gt.max(2) < 30
    # A line may move by a part of an input pixel, as aliasing hides its place.
    darkest_nearby = cv2.erode(drawing.max(2), np.ones((scale + 1, scale + 1)))
    assert (darkest_nearby[ink] < 90).mean() > 0.99


def test_flat_areas_lose_their_jpeg_artefacts(scale):
    gt, drawing, sharp = restored(scale, DRAWING, SHARP)
    around = np.ones((3 * scale, 3 * scale))
    flat = cv2.morphologyEx(gt, cv2.MORPH_GRADIENT, around).max(2) == 0

    def grain(pixels):
        return np.abs(cv2.Laplacian(pixels, cv2.CV_32F))[flat].mean()

    assert grain(drawing) < grain(sharp) / 2


def test_a_noisy_still_scene_flickers_no_more_than_with_the_faithful_weights(scale):
    chance = np.random.default_rng(0)
    gt = cartoon(scale)
    frames = [degraded(gt, scale, chance, *NOISY) for _ in range(6)]

    def flicker(names):
        model = lmlt_arch.load(names[scale])
        return np.std([lmlt_arch.upscale(frame, model) for frame in frames], axis=0).mean()

    assert flicker(DRAWING) <= flicker(PHOTO)
