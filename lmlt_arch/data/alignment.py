"""Registers a camera's pair and matches its colours.

Only the ground truth changes. The input keeps the noise and the blur that the network must learn.
"""

from dataclasses import dataclass, field
from statistics import median

import numpy as np

from lmlt_arch.common.errors import first_few
from lmlt_arch.data.registration import as_unit, registered
from lmlt_arch.images.depth import FULL_RANGE
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels

COLOUR_BLUR = 4  # in input pixels. It hides the difference in sharpness from the colour fit
MAX_REMAINING = 1  # pixel of the ground truth, past which a pair is named as still shifted


@dataclass
class Aligner:
    register: bool
    match_colours: bool
    white_level: int = FULL_RANGE  # of the set's 16-bit images
    # What was found, by file: in pixels of the ground truth, and in levels of 255.
    shifts: dict[str, float] = field(default_factory=dict)
    remaining_shifts: dict[str, float] = field(default_factory=dict)
    colour_changes: dict[str, float] = field(default_factory=dict)

    def align(self, gt: Pixels, lq: Pixels, scale: int, file: str) -> tuple[Pixels, Pixels]:
        if self.register:
            gt, lq, self.shifts[file], remaining = registered(gt, lq, scale, file)
            if remaining is not None:
                self.remaining_shifts[file] = remaining
        if self.match_colours:
            gt, self.colour_changes[file] = _in_colours_of(gt, lq, scale, self.white_level)
        return gt, lq

    def findings(self) -> list[str]:
        found = {
            "Registration moved the ground truth by {} pixels": self.shifts,
            "The worst tenth of each pair remains shifted by {} pixels": self.remaining_shifts,
            "Colour matching changed the ground truth by {} levels of 255": self.colour_changes,
        }
        lines = []
        for text, by_file in found.items():
            worst = sorted(by_file.items(), key=lambda entry: -entry[1])[:3]
            listed = first_few(f"{file} ({value:.1f})" for file, value in worst)
            if listed:
                typical = text.format(f"a median of {median(by_file.values()):.2f}")
                lines.append(f"{typical}, and most in {listed}.")
        shifted = [file for file, left in self.remaining_shifts.items() if left > MAX_REMAINING]
        if shifted:
            lines.append(
                f"Warning: parts of {first_few(sorted(shifted))} are still more than a pixel off, "
                "as parallax or a moving object leaves them. Such pairs teach a network to blur."
            )
        return lines


def _in_colours_of(gt: Pixels, lq: Pixels, scale: int, white_level: int) -> tuple[Pixels, float]:
    """Fits one affine map of colours by least squares. Also returns the mean change, of 255."""
    values = as_unit(gt)
    shared = values[: len(lq) * scale, : lq.shape[1] * scale]
    reduced = cv2.resize(shared, lq.shape[1::-1], interpolation=cv2.INTER_AREA)
    wanted = as_unit(lq) if lq.shape[2] == gt.shape[2] else as_unit(lq).mean(2, keepdims=True)
    source = _blurred_colours(reduced)
    gaps = _blurred_colours(wanted) - source
    # The change is fitted, with a ridge, so that colours which the pair lacks stay as they are.
    # The ridge follows the brightness, or it would outweigh dim data.
    centred = source - source.mean(0)
    ridge = 4e-6 * len(source) * (np.square(source).mean() + 1e-12) * np.eye(gt.shape[2])
    matrix = np.linalg.solve(centred.T @ centred + ridge, centred.T @ gaps)
    offset = gaps.mean(0) - source.mean(0) @ matrix
    change = values @ matrix.astype(np.float32) + offset.astype(np.float32)
    full = np.iinfo(gt.dtype).max
    white = min(white_level, full)
    matched = ((values + change) * full).round().clip(0, white).astype(gt.dtype)
    return matched, 255 * float(np.abs(change).mean()) * full / white


def _blurred_colours(image: Pixels) -> np.ndarray:
    """Returns a sample of the blurred image's colours, one in each row."""
    blurred = np.atleast_3d(cv2.GaussianBlur(image, (0, 0), COLOUR_BLUR))[::2, ::2]
    return blurred.reshape(-1, blurred.shape[2]).astype(float)
