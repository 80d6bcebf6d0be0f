"""Random changes to a training patch, which make a small set of photos act like a larger one."""

import random

import numpy as np

from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels, Raster


def flip_and_rotate(patches: list[Pixels], use_hflip: bool, use_rot: bool) -> list[Pixels]:
    """Draws as BasicSR's `augment` does, which would write into the LMDB's read-only map."""
    hflip, vflip, transpose = (on and random.random() < 0.5 for on in (use_hflip, use_rot, use_rot))
    patches = [patch.astype(patch.dtype.newbyteorder("="), copy=False) for patch in patches]
    if hflip or vflip:
        patches = [cv2.flip(patch, -1 if hflip and vflip else int(hflip)) for patch in patches]
    return [np.atleast_3d(cv2.transpose(patch) if transpose else patch) for patch in patches]


def vary_colours(patch: Pixels, recolour: float, contrast: float) -> Pixels:
    """Both arguments are probabilities. With 0 nothing is drawn, so later draws stay the same."""
    white = Raster(patch).white
    if recolour and random.random() < recolour:
        patch = patch[..., np.random.permutation(patch.shape[2])]
        patch = white - patch if random.random() < 0.5 else patch
    if contrast and random.random() < contrast:
        # Clipping leaves flat areas with sharp edges, like print, which photos seldom have.
        gain = 1.5 * 6 ** random.random()
        pivot = np.quantile(patch, random.uniform(0.2, 0.8), axis=(0, 1))
        stretched = (patch - pivot) * gain + pivot / 2 + white / 4
        patch = np.asarray(stretched.round().clip(0, white), patch.dtype)
    return patch
