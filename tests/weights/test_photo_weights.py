"""What docs/weights.md promises of the photo weights' results."""

import cv2
import numpy as np
import pytest
from PIL import Image
from weights.degrading import degraded, psnr

import lmlt_arch
from lmlt_arch.weights.names import PHOTO, SHARP

# Blur in pixels of the input, noise in levels, a format and its quality.
CLEAN = (0, 0)
JPEG = (0, 0, "JPEG", 65)
BLURRED = [(0.5, 0, "JPEG", 85), (0.75, 5, "JPEG", 60)]
UNBLURRED = [CLEAN, JPEG, (0, 7), (0, 4, "JPEG", 80), (0, 0, "WEBP", 65)]


def set14(benchmarks, scale, conditions):
    """Yields each ground truth and its inputs, which the training set's code has no part in."""
    chance = np.random.default_rng(0)
    for file in sorted((benchmarks / "Set14/HR").iterdir()):
        gt = np.array(Image.open(file).convert("RGB"))
        gt = gt[: len(gt) // scale * scale, : gt.shape[1] // scale * scale]
        yield gt, [degraded(gt, scale, chance, *condition) for condition in conditions]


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
