"""Solves for the last convolution at a new scale, by reweighted least squares.

Bicubic reduction blurs alike at every scale, in pixels of the input, so one body serves them all.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.adapting.resizing import resized
from lmlt_arch.common.errors import UserError
from lmlt_arch.data.bicubic import downscale, trim
from lmlt_arch.engine.fast_path import accelerate
from lmlt_arch.engine.geometry import mirror_to_multiple
from lmlt_arch.families.family import Family
from lmlt_arch.images.raster import Pixels
from lmlt_arch.upscaling.pixels import as_batch

TILE = 256  # input pixels a side, at most: this bounds the memory
ROWS = 4096  # equations that are summed at a time
RIDGE = 1e-7
LEAST_ERROR = 2 / 255  # a smaller error gives a pixel no more weight
PIXELS_PER_UNKNOWN = 10  # with fewer, the layer would learn the photos by heart


class LastLayer:
    """Each call of `fit` is one pass over the photos, and improves `network`'s last layer."""

    def __init__(self, family: Family[Any], trained: nn.Module, scale: int) -> None:
        self.scale = scale
        self.cell = family.cell
        self.passes = 0
        self.network = resized(family, trained, upscaling_factor=scale)
        self.layer = family.last_layer_of(self.network)
        self.channels = self.layer.out_channels // scale**2
        # As a network whose last layer hands on its input, the body runs on the fast path.
        self.spread = math.ceil(math.sqrt(self.layer.in_channels / self.channels))
        body = resized(family, trained, upscaling_factor=self.spread)
        nn.init.dirac_(family.last_layer_of(body).weight)
        nn.init.zeros_(family.last_layer_of(body).bias)
        self.body = accelerate(body)
        self.unknowns = self.layer.weight[0].numel() + 1
        shape = (self.unknowns, self.unknowns + self.layer.out_channels)
        self.sums = self.layer.weight.new_zeros(shape, dtype=torch.float64)
        self.solution: Tensor | None = None

    def fit(self, photos: Iterable[Pixels]) -> None:
        """Each pass sees the photos turned and shifted another way."""
        if self.passes == 1:  # the first pass is unweighted, and only supplies the errors
            self.sums.zero_()
        pixels = 0
        for index, photo in enumerate(photos):
            for gt, small in self._tiles(_varied(photo, self.passes + index, self.scale)):
                self._add(gt, small)
                pixels += small[0, 0].numel()
        if pixels < PIXELS_PER_UNKNOWN * self.unknowns:
            needed = PIXELS_PER_UNKNOWN * self.unknowns * self.scale**2
            raise UserError(f"These photos are too few: x{self.scale} needs {needed:,} pixels.")
        self._solve()
        self.passes += 1

    def _tiles(self, photo: Pixels) -> Iterator[tuple[Tensor, Tensor]]:
        s = self.scale
        device = self.sums.device
        if min(photo.shape[:2]) < s:
            return
        gt = trim(photo, s)
        small = downscale(photo, s)
        for top, bottom in _spans(small.shape[0]):
            for left, right in _spans(small.shape[1]):
                big = as_batch(gt[s * top : s * bottom, s * left : s * right], self.channels)
                little = as_batch(small[top:bottom, left:right], self.channels)
                yield big.to(device), little.to(device).contiguous()

    def _add(self, gt: Tensor, small: Tensor) -> None:
        # The layer also sees the features of the padding, one pixel past the image.
        h, w = small.shape[2:]
        whole = mirror_to_multiple(small, self.cell)
        features = F.pixel_unshuffle(self.body(whole), self.spread)[:, : self.layer.in_channels]
        padded = F.pad(features, (1, 1, 1, 1))[:, :, : h + 2, : w + 2]
        targets = F.pixel_unshuffle(gt, self.scale)
        step = max(ROWS // small.shape[3], 1)
        for top in range(0, small.shape[2], step):
            seen = F.unfold(padded[:, :, top : top + step + 2], 3)
            wanted = targets[:, :, top : top + step].flatten(2)
            terms = torch.cat([seen, torch.ones_like(seen[:, :1]), wanted], dim=1)
            terms = terms.transpose(0, 1).flatten(1).double()  # a column for each input pixel
            if self.solution is not None:  # weights of 1 / error turn squares into an L1 loss
                errors = self.solution @ terms[: self.unknowns] - terms[self.unknowns :]
                terms *= errors.square().mean(0).add(LEAST_ERROR**2).pow(-0.25)
            self.sums.addmm_(terms[: self.unknowns], terms.T)

    def _solve(self) -> None:
        gram, moments = self.sums.split([self.unknowns, self.layer.out_channels], dim=1)
        ridge = torch.eye(self.unknowns).to(gram) * RIDGE * gram.diagonal().mean()
        solution = torch.linalg.solve(gram + ridge, moments).T
        self.solution = solution
        self.layer.weight.copy_(solution[:, :-1].reshape(self.layer.weight.shape))
        self.layer.bias.copy_(solution[:, -1])


def _varied(photo: Pixels, case: int, scale: int) -> Pixels:
    photo = np.rot90(photo[:, ::-1] if case & 4 else photo, case)
    return np.ascontiguousarray(photo[case // 2 % scale :, case // 3 % scale :])


def _spans(length: int) -> list[tuple[int, int]]:
    count = math.ceil(length / TILE)
    return [(length * index // count, length * (index + 1) // count) for index in range(count)]
