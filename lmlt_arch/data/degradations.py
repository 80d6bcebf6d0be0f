"""Degrades ground truth into an input. It draws from the same generators as BasicSR does.

Pixels are (H, W, 3) of 8 or 16 bits throughout, so each step rounds as a saved file would.
"""

import math
import random
from collections.abc import Callable
from typing import TypeGuard, TypeVar

import numpy as np
from basicsr.data import degradations
from PIL import Image

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.degradation import (
    Blur,
    Codec,
    Compression,
    DegradationOptions,
    Jpeg,
    Noise,
    Round,
    Sharpen,
    Step,
    Video,
)
from lmlt_arch.data.bicubic import downscale, pillow_resize
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels, Raster

AnyStep = TypeVar("AnyStep", bound=Step)

_METHODS = {"area": cv2.INTER_AREA, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}
_ANTIALIASED = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
_IRREGULAR = ("aniso", "generalized_iso", "generalized_aniso", "plateau_iso", "plateau_aniso")
_IRREGULAR_ODDS = (25, 12, 3, 12, 3)  # Real-ESRGAN's
LARGEST_ZOOM = 1.5  # of the ground truth, on the way
MACROBLOCK = 16
GRAIN_SIGMAS = (0.4, 1.2)  # of coarse noise, in pixels


def _happens(probability: float) -> bool:
    return random.random() < probability


def happens_if_set(probability: float) -> bool:
    """Draws nothing at 0, so a seeded set that leaves the key out keeps its stored scores."""
    return probability > 0 and _happens(probability)


def _drawn(step: AnyStep | None) -> TypeGuard[AnyStep]:
    return step is not None and _happens(step.probability)


class DegradedPair:
    """One random pair. `pixels` is the input, and `applied` lists what was done to it."""

    def __init__(
        self, gt: Pixels, scale: int, options: DegradationOptions, grey: bool = False
    ) -> None:
        self.gt = gt
        self.pixels = gt
        self.scale = scale
        self.grey = grey
        self.size = (gt.shape[1] // scale, gt.shape[0] // scale)
        self.applied: list[str] = []
        self._clean: Pixels | None = None
        self._nearest = options.nearest
        self._antialias = options.antialias
        spared = _happens(options.clean)
        if options.earlier and not (spared or happens_if_set(1 - options.earlier.probability)):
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
        if _drawn(steps.sharpen):
            self._sharpen(steps.sharpen)
        if _drawn(steps.ringing):
            cutoff = random.uniform(*steps.ringing.cutoff)
            side = random.randrange(7, 22, 2)
            kernel = degradations.circular_lowpass_kernel(cutoff * math.pi, side)
            self.pixels = cv2.filter2D(self.pixels, -1, kernel)
            self.applied.append(f"ringing {cutoff:.2f}")
        if _drawn(steps.video):
            self._recode(steps.video)
        for compression in (steps.jpeg, steps.webp):
            if _drawn(compression):
                self._compress(compression)

    @property
    def _zoom(self) -> float:
        """The length that one pixel of the input has at this point."""
        return self.pixels.shape[1] / self.size[0]

    def _blur(self, blur: Blur) -> None:
        low, high = (end * self._zoom for end in blur.sigma)
        if _happens(blur.irregular):
            sigmas = (low, math.nextafter(high, math.inf))
            side = 2 * math.ceil(3 * high) + 1
            kernel = degradations.random_mixed_kernels(
                _IRREGULAR,
                _IRREGULAR_ODDS,
                kernel_size=side,
                sigma_x_range=sigmas,
                sigma_y_range=sigmas,
                rotation_range=(-math.pi, math.pi),
                betag_range=(0.5, 4),
                betap_range=(1, 2),
            )
            self.pixels = cv2.filter2D(self.pixels, -1, kernel)
            self.applied.append("irregular blur")
        else:
            sigma = random.uniform(low, high)
            self.pixels = cv2.GaussianBlur(self.pixels, (0, 0), sigma)
            self.applied.append(f"blur {sigma / self._zoom:.2f}")

    def _sharpen(self, settings: Sharpen) -> None:
        """An unsharp mask, which leaves the halos that cameras and editors do."""
        sigma = random.uniform(*settings.sigma)
        amount = random.uniform(*settings.amount)
        blurred = cv2.GaussianBlur(self.pixels, (0, 0), sigma * self._zoom)
        self.pixels = cv2.addWeighted(self.pixels, 1 + amount, blurred, -amount, 0)
        self.applied.append(f"sharpen {amount:.1f}")

    def _resize(self, factor: float) -> None:
        width, height = (max(round(side * factor), 1) for side in self.size)
        if self.pixels.shape[:2] == (height, width):
            return
        if happens_if_set(self._nearest):
            method = "nearest"
            self.pixels = pillow_resize(self.pixels, (width, height), Image.Resampling.NEAREST)
        elif happens_if_set(self._antialias):
            kernel = random.choice(_ANTIALIASED)
            method = f"antialiased {kernel.name.lower()}"
            self.pixels = pillow_resize(self.pixels, (width, height), kernel)
        else:
            method = random.choice(list(_METHODS))
            self.pixels = cv2.resize(self.pixels, (width, height), interpolation=_METHODS[method])
        self.applied.append(f"{method} to {factor:.2g}")

    def _add_noise(self, settings: Noise) -> None:
        white = Raster(self.pixels).white
        sigma = random.uniform(*settings.sigma)
        values = self.pixels.astype(np.float32) / white
        grey = _happens(settings.grey) or self.grey
        shot = _happens(settings.shot)
        coarse = happens_if_set(settings.coarse)
        if shot:
            noise = degradations.generate_poisson_noise(values, 1, grey)
        else:
            noise = degradations.generate_gaussian_noise(values, sigma, grey)
        if coarse:  # as after demosaicing: neighbours agree, above all in colour
            luma = noise.mean(2, keepdims=True)
            grain = random.uniform(*GRAIN_SIGMAS)
            chroma = cv2.GaussianBlur(noise - luma, (0, 0), 2 * grain)
            noise = cv2.GaussianBlur(luma, (0, 0), grain)[..., None] + chroma
        if shot or coarse:  # blur weakens noise, and BasicSR's shot noise depends on the image
            noise *= sigma / 255 / (noise.std() or 1)
        self.pixels = ((values + noise).clip(0, 1) * white).round().astype(self.pixels.dtype)
        kinds = [kind for kind, on in (("coarse", coarse), ("grey", grey), ("shot", shot)) if on]
        self.applied.append(" ".join([*kinds, f"noise {sigma:.1f}"]))

    def _recode(self, settings: Video) -> None:
        from lmlt_arch.videos.recoding import CODECS, recoded  # PyAV is an extra

        codec = random.choice(list(CODECS))
        qp = random.randint(*settings.qp)
        self._through_codec(settings, lambda rgb: recoded(rgb, codec, qp), multiple=2)
        self.applied.append(f"{codec} {qp}")

    def _compress(self, settings: Compression) -> None:
        """Applies JPEG or WebP. BasicSR's `add_jpg_compression` has no 4:4:4 and no WebP."""
        quality = random.randint(*settings.quality)
        name = "WebP"
        flags = [cv2.IMWRITE_WEBP_QUALITY, quality]
        if isinstance(settings, Jpeg):
            name = "JPEG"
            flags = [cv2.IMWRITE_JPEG_QUALITY, quality]
            if _happens(settings.full_colour):
                flags += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]

        def decoded(rgb: Pixels) -> Pixels:
            bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
            written, content = cv2.imencode(f".{name.lower()}", bgr, flags)
            read = cv2.imdecode(content, cv2.IMREAD_COLOR) if written else None
            if read is None:
                raise UserError(f"{name} cannot hold {rgb.shape[1]}x{rgb.shape[0]} pixels.")
            return cv2.cvtColor(read, cv2.COLOR_BGR2RGB)

        self._through_codec(settings, decoded)
        self.applied.append(f"{name} {quality}")

    def _through_codec(
        self, settings: Codec, codec: Callable[[Pixels], Pixels], multiple: int = 1
    ) -> None:
        """`codec` gets 8 bits, and sides that are a multiple of `multiple`."""
        # A photo that was cropped or turned after saving has its blocks elsewhere.
        shifted = _happens(settings.off_grid)
        raster = Raster(self.pixels)
        top, left = (random.randrange(MACROBLOCK) * shifted for _ in range(2))
        bottom = top + self.pixels.shape[0]
        right = left + self.pixels.shape[1]
        margins = (top, -bottom % multiple, left, -right % multiple)
        padded = cv2.copyMakeBorder(raster.in_8_bits().pixels, *margins, cv2.BORDER_REFLECT)
        levels = codec(padded)[top:bottom, left:right].astype(self.pixels.dtype)
        self.pixels = levels * (raster.white // 255)


class ScreenPair(DegradedPair):
    """A pair whose input is as a screen would show it: each pixel is the mean of its area."""

    def __init__(self, gt: Pixels, scale: int) -> None:
        super().__init__(gt, scale, DegradationOptions())
        self.pixels = cv2.resize(gt, self.size, interpolation=cv2.INTER_AREA)
        self.applied.append("pattern")
