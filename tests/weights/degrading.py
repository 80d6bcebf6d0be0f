"""Degrades and scores images, without the training set's code."""

import io

import cv2
import numpy as np
from basicsr.metrics import calculate_psnr
from helpers import pixels_of
from PIL import Image

BICUBIC = Image.Resampling.BICUBIC


def degraded(gt, scale, chance, blur, noise, kind=None, quality=None, kernel=BICUBIC):
    image = Image.fromarray(cv2.GaussianBlur(gt, (0, 0), blur * scale) if blur else gt)
    image = image.resize([side // scale for side in image.size], kernel)
    pixels = chance.normal(np.array(image), noise).round().clip(0, 255).astype(np.uint8)
    if kind:
        Image.fromarray(pixels).save(file := io.BytesIO(), kind, quality=quality)
    return pixels_of(file).copy() if kind else pixels


def psnr(result, gt, scale):
    return calculate_psnr(result[..., ::-1], gt[..., ::-1], scale, test_y_channel=True)
