"""Degrades ground truth into an input. It draws from the same generators as BasicSR does.

Pixels are (H, W, 3) of 8 or 16 bits throughout, so each step rounds as a saved file would.
"""

import math
import random
from typing import TypeGuard, TypeVar

import numpy as np
from basicsr.data import degradations

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.degradation import (
    Blur,
    Compression,
    DegradationOptions,
    Jpeg,
    Noise,
    Round,
    Step,
)
from lmlt_arch.data.bicubic import downscale
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels, Raster

AnyStep = TypeVar("AnyStep", bound=Step)

_METHODS = {"area": cv2.INTER_AREA, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}
_IRREGULAR = ("aniso", "generalized_iso", "generalized_aniso", "plateau_iso", "plateau_aniso")
_IRREGULAR_ODDS = (25, 12, 3, 12, 3)  # Real-ESRGAN's
LARGEST_ZOOM = 1.5  # of the ground truth, on the way
MACROBLOCK = 16


def _happens(probability: float) -> bool:
    return random.random() < probability


def _drawn(step: AnyStep | None) -> TypeGuard[AnyStep]:
    return step is not None and _happens(step.probability)


class DegradedPair:
    """One random pair. `pixels` is the input, and `applied` lists what was done to it."""

    def __init__(
        self, gt: Pixels, scale: int, options: DegradationOptions, grey: bool = False
    ) -> None:
        self.gt, self.pixels, self.scale, self.grey = gt, gt, scale, grey
        self.size = (gt.shape[1] // scale, gt.shape[0] // scale)
        self.applied: list[str] = []
        self._clean: Pixels | None = None
        spared = _happens(options.clean)
        if options.earlier and not spared:
            self._round(options.earlier, last=False)
        self._round(Round() if spared else options, last=True)

    @property
    def clean(self) -> Pixels:
        """The standard bicubic input."""
        if self._clean is None:
            self._clean = downscale(self.gt, self.scale)
        return self._clean

    def _round(self, steps: Round, last: bool) -> None:
        if _drawn(steps.blur):
            self._blur(steps.blur)
        if _drawn(steps.resize):
            factor = math.exp(random.uniform(*map(math.log, steps.resize.factor)))
            self._resize(min(factor, LARGEST_ZOOM * self.scale))
        elif last and self.pixels.shape == self.gt.shape:
            untouched = self.pixels is self.gt
            self.pixels = self.clean if untouched else downscale(self.pixels, self.scale)
        elif last:
            self._resize(1)
        if _drawn(steps.noise):
            self._add_noise(steps.noise)
        if last:
            self._resize(1)
        if _drawn(steps.ringing):
            cutoff, side = random.uniform(*steps.ringing.cutoff), random.randrange(7, 22, 2)
            kernel = degradations.circular_lowpass_kernel(cutoff * math.pi, side)
            self.pixels = cv2.filter2D(self.pixels, -1, kernel)
            self.applied.append(f"ringing {cutoff:.2f}")
        for compression in (steps.jpeg, steps.webp):
            if _drawn(compression):
                self._compress(compression)

    def _blur(self, blur: Blur) -> None:
        zoom = self.pixels.shape[1] / self.size[0]
        low, high = (end * zoom for end in blur.sigma)
        if _happens(blur.irregular):
            sigmas, side = (low, math.nextafter(high, math.inf)), 2 * math.ceil(3 * high) + 1
            kernel = degradations.random_mixed_kernels(
                _IRREGULAR,
                _IRREGULAR_ODDS,
                side,
                sigmas,
                sigmas,
                (-math.pi, math.pi),
                (0.5, 4),
                (1, 2),
            )
            self.pixels = cv2.filter2D(self.pixels, -1, kernel)
            self.applied.append("irregular blur")
        else:
            sigma = random.uniform(low, high)
            self.pixels = cv2.GaussianBlur(self.pixels, (0, 0), sigma)
            self.applied.append(f"blur {sigma / zoom:.2f}")

    def _resize(self, factor: float) -> None:
        width, height = (max(round(side * factor), 1) for side in self.size)
        if self.pixels.shape[:2] != (height, width):
            method = random.choice(list(_METHODS))
            self.pixels = cv2.resize(self.pixels, (width, height), interpolation=_METHODS[method])
            self.applied.append(f"{method} to {factor:.2g}")

    def _add_noise(self, settings: Noise) -> None:
        white, sigma = Raster(self.pixels).white, random.uniform(*settings.sigma)
        values = self.pixels.astype(np.float32) / white
        grey, shot = _happens(settings.grey) or self.grey, _happens(settings.shot)
        if shot:  # BasicSR's strength depends on how many levels the image has
            noise = degradations.generate_poisson_noise(values, 1, grey)
            noise *= sigma / 255 / (noise.std() or 1)
        else:
            noise = degradations.generate_gaussian_noise(values, sigma, grey)
        self.pixels = ((values + noise).clip(0, 1) * white).round().astype(self.pixels.dtype)
        kind = "shot noise" if shot else "noise"
        self.applied.append(f"grey {kind} {sigma:.1f}" if grey else f"{kind} {sigma:.1f}")

    def _compress(self, settings: Compression) -> None:
        """Applies JPEG or WebP. BasicSR's `add_jpg_compression` has no 4:4:4 and no WebP."""
        quality = random.randint(*settings.quality)
        name, flags = "WebP", [cv2.IMWRITE_WEBP_QUALITY, quality]
        if isinstance(settings, Jpeg):
            name, flags = "JPEG", [cv2.IMWRITE_JPEG_QUALITY, quality]
            if _happens(settings.full_colour):
                flags += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
        # A photo that was cropped or turned after saving has its blocks elsewhere.
        shifted = _happens(settings.off_grid)
        top, left = (random.randrange(MACROBLOCK) * shifted for _ in range(2))
        stored = cv2.cvtColor(Raster(self.pixels).in_8_bits().pixels, cv2.COLOR_RGB2BGR)
        padded = cv2.copyMakeBorder(stored, top, 0, left, 0, cv2.BORDER_REFLECT)
        written, content = cv2.imencode(f".{name.lower()}", padded, flags)
        decoded = cv2.imdecode(content, cv2.IMREAD_COLOR) if written else None
        if decoded is None:
            raise UserError(f"{name} cannot hold {padded.shape[1]}x{padded.shape[0]} pixels.")
        levels = cv2.cvtColor(decoded[top:, left:], cv2.COLOR_BGR2RGB).astype(self.pixels.dtype)
        self.pixels = levels * (Raster(self.pixels).white // 255)
        self.applied.append(f"{name} {quality}")
