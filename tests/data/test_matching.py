"""`check` tells degraded inputs from inputs that belong to something else."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data
from helpers import pairs, save_image, train_file

from lmlt_arch.data.bicubic import downscale, trim
from lmlt_arch.data.paired_dataset import mismatch

PHOTOS = [skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee()]


def degraded(small):
    noise = np.random.default_rng(0).normal(0, 25, small.shape)
    yield small
    yield small * np.uint16(257)
    yield (small + noise).clip(0, 255).astype(np.uint8)
    yield cv2.imdecode(cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 10])[1], 1)
    yield cv2.GaussianBlur(small, (0, 0), 1.5)
    yield (80 * (small / 255) ** 2).astype(np.uint8)


@pytest.mark.parametrize("scale", [1, 2, 3, 4])
def test_degradation_passes_and_a_shift_of_one_pixel_does_not(scale):
    for photo, other in zip(PHOTOS, [*PHOTOS[1:], PHOTOS[0]], strict=True):
        gt = trim(photo, scale)
        small = downscale(gt, scale)
        assert [mismatch(gt, each, scale) for each in degraded(small)] == [None] * 6
        for axis, shift in ((0, 1), (1, -2), (1, 5)):
            shifted = downscale(np.roll(gt, shift, axis), scale)
            assert mismatch(gt, shifted, scale) == f"shifted by about {abs(shift)} px"
        for wrong in (small[::-1], cv2.resize(other, small.shape[1::-1]), 0 * small):
            assert mismatch(gt, wrong, scale) == "another image"


def test_flat_and_tiny_pairs_tell_nothing():
    chance = np.random.default_rng(0)
    for h, w in ((1, 1), (1, 300), (7, 9), (8, 8), (40, 40)):
        noise = chance.integers(0, 256, (h, w, 3), np.uint8)
        assert mismatch(np.full((2 * h, 2 * w, 3), 99, np.uint8), noise, 2) is None
        assert mismatch(noise.repeat(2, 0).repeat(2, 1), noise, 2) is None


def test_check_warns_of_a_ground_truth_that_was_cut_for_another_scale(basicsr):
    save_image(cv2.resize(PHOTOS[2], (742, 502)), "photo.png")
    for scale in (2, 4):
        basicsr("prepare", "photo.png", "--out", f"x{scale}", "--scale", scale, "--tiles")
    file = train_file(Path("x2"), datasets__val=pairs(Path("x2"), lmdb=True))
    assert basicsr("check", "-opt", file).endswith("is ready to train.\n")
    mixed = ["--force_yml", "datasets:train:dataroot_gt=x4/HR.lmdb"]
    for command in ("check", "train"):
        text = basicsr(command, "-opt", file, *mixed)
        assert "4 of 6 sampled inputs" in text and "photo_s003 (shifted by about 2 px)" in text
