"""Changes to a training patch that make a small set of photos stand for a larger one."""

import random

import numpy as np

from lmlt_arch.images.raster import Pixels, Raster


def varied(patch: Pixels, recolour: float, contrast: float) -> Pixels:
    """A share of 0 draws nothing, which keeps the samples of a run that lacks the key."""
    if recolour and random.random() < recolour:
        patch = _recoloured(patch)
    if contrast and random.random() < contrast:
        patch = _hardened(patch)
    return patch


def _recoloured(patch: Pixels) -> Pixels:
    shuffled = patch[..., np.random.permutation(patch.shape[2])]
    return Raster(patch).white - shuffled if random.random() < 0.5 else shuffled


def _hardened(patch: Pixels) -> Pixels:
    """Clipping leaves flat areas with sharp edges, like print, which photos seldom have."""
    white, gain = Raster(patch).white, 1.5 * 6 ** random.random()
    pivot = np.quantile(patch, random.uniform(0.2, 0.8), axis=(0, 1))
    stretched = (patch - pivot) * gain + pivot / 2 + white / 4
    return np.asarray(stretched.round().clip(0, white), patch.dtype)
