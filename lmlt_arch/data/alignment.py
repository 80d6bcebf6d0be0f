"""Registers a camera's pair and matches its colours.

Only the ground truth changes. The input keeps the noise and the blur that the network must learn.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from lmlt_arch.common.errors import UserError, first_few
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels

ALIKE = 0.8  # the least correlation of a registered pair
FEATURE_SIDE = 1024  # larger images are reduced to this for finding features
COLOUR_BLUR = 4  # in input pixels. It hides the difference in sharpness from the colour fit
LANCZOS_REACH = 4

Matrix = np.ndarray  # a homography


@dataclass
class Aligner:
    register: bool
    match_colours: bool
    # What was found, by file: in pixels of the ground truth, and in levels of 255.
    shifts: dict[str, float] = field(default_factory=dict)
    colour_changes: dict[str, float] = field(default_factory=dict)

    def align(self, gt: Pixels, lq: Pixels, scale: int, file: str) -> tuple[Pixels, Pixels]:
        if self.register:
            gt, lq, self.shifts[file] = _registered(gt, lq, scale, file)
        if self.match_colours:
            gt, self.colour_changes[file] = _in_colours_of(gt, lq, scale)
        return gt, lq

    def findings(self) -> list[str]:
        found = {
            "Registration moved the ground truth by {} pixels": self.shifts,
            "Colour matching changed the ground truth by {} levels of 255": self.colour_changes,
        }
        lines = []
        for text, by_file in found.items():
            worst = sorted(by_file.items(), key=lambda entry: -entry[1])[:3]
            if listed := first_few(f"{file} ({value:.1f})" for file, value in worst):
                typical = text.format(f"a median of {median(by_file.values()):.2f}")
                lines.append(f"{typical}, and most in {listed}.")
        return lines


def _unit(pixels: Pixels) -> Pixels:
    return pixels.astype(np.float32) / np.iinfo(pixels.dtype).max


def _resizing(across: float, down: float) -> Matrix:
    """Maps the centres of pixels as resizing does."""
    return np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]])


def _resized(image: Pixels, height: int, width: int) -> tuple[Pixels, Matrix]:
    """Also returns the way back from the result's pixels to the image's."""
    back = _resizing(image.shape[1] / width, len(image) / height)
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA), back


def _registered(gt: Pixels, lq: Pixels, scale: int, file: str) -> tuple[Pixels, Pixels, float]:
    """Returns the part that both show, and how far the ground truth's pixels moved on average."""
    to_gt = _homography(_unit(gt).mean(2), _unit(lq).mean(2), scale)
    box = None if to_gt is None else _shared_box(to_gt, gt.shape, lq.shape)
    if to_gt is None or box is None:
        raise UserError(f"Cannot register {file}: it and its input do not show the same thing.")
    top, bottom, left, right = box
    size = (right - left) * scale, (bottom - top) * scale
    to_lq = np.array([[1, 0, left], [0, 1, top], [0, 0, 1]]) @ _resizing(1 / scale, 1 / scale)
    flags = cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
    warped = cv2.warpPerspective(
        gt, to_gt @ to_lq, size, flags=flags, borderMode=cv2.BORDER_REFLECT
    )
    grid = np.mgrid[left : right - 1 : 9j, top : bottom - 1 : 9j].reshape(2, -1).T
    moves = _mapped(to_gt, grid) - _mapped(_resizing(scale, scale), grid)
    return np.atleast_3d(warped), lq[top:bottom, left:right], float(np.hypot(*moves.T).mean())


def _mapped(matrix: Matrix, points: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(points[None].astype(float), matrix)[0]


def _homography(gt: Pixels, lq: Pixels, scale: int) -> Matrix | None:
    """Returns the map from the input's pixels to the ground truth's. Both images are grey."""
    reduced, back = _resized(gt, max(len(gt) // scale, 1), max(gt.shape[1] // scale, 1))
    criteria = (cv2.TERM_CRITERIA_EPS | cv2.TERM_CRITERIA_COUNT, 50, 1e-6)
    for start in _starts(reduced, lq):
        with suppress(cv2.error):  # it does not converge from this start
            fit, found = cv2.findTransformECC(
                lq, reduced, start.astype(np.float32), cv2.MOTION_HOMOGRAPHY, criteria
            )
            if fit >= ALIKE:
                return back @ found
    return None


def _starts(gt: Pixels, lq: Pixels) -> Iterator[Matrix]:
    """Yields first guesses: from matched features if there are enough, and then from the frames."""
    (from_points, from_features), (to_points, to_features) = _features(lq), _features(gt)
    if min(len(from_points), len(to_points)) > 1:
        nearest = cv2.BFMatcher().knnMatch(from_features, to_features, k=2)
        pairs = [(a.queryIdx, a.trainIdx) for a, b in nearest if a.distance < 0.75 * b.distance]
        if len(pairs) >= 8:
            sources, targets = np.transpose(pairs)
            affine, _ = cv2.estimateAffinePartial2D(from_points[sources], to_points[targets])
            if affine is not None:
                yield np.vstack([affine, [0, 0, 1]])
    yield _resizing(gt.shape[1] / lq.shape[1], len(gt) / len(lq))


def _features(image: Pixels) -> tuple[np.ndarray, np.ndarray]:
    factor = min(FEATURE_SIDE / max(image.shape), 1)
    small, back = _resized(image, *(max(round(side * factor), 1) for side in image.shape))
    levels = cv2.normalize(small, small.copy(), 0, 255, cv2.NORM_MINMAX).astype(np.uint8)
    places, features = cv2.SIFT.create(2000).detectAndCompute(levels, None)
    points = np.array([place.pt for place in places])
    return _mapped(back, points) if len(points) else points, features


def _shared_box(
    to_gt: Matrix, gt_shape: tuple[int, ...], lq_shape: tuple[int, ...]
) -> tuple[int, int, int, int] | None:
    """Returns top, bottom, left and right in the input, of a box inside the ground truth."""
    near, (far_y, far_x) = LANCZOS_REACH, (side - 1 - LANCZOS_REACH for side in gt_shape[:2])
    corners = np.array([(near, near), (far_x, near), (near, far_y), (far_x, far_y)])
    x, y = _mapped(np.linalg.inv(to_gt), corners).T
    top, left = (int(np.ceil(max(*edge, 0))) for edge in (y[:2], x[::2]))
    bottom, right = int(min(*y[2:] + 1, lq_shape[0])), int(min(*x[1::2] + 1, lq_shape[1]))
    return (top, bottom, left, right) if min(bottom - top, right - left) >= 8 else None


def _in_colours_of(gt: Pixels, lq: Pixels, scale: int) -> tuple[Pixels, float]:
    """Fits one affine map of colours by least squares. Also returns the mean change, of 255."""
    values, white = _unit(gt), np.iinfo(gt.dtype).max
    reduced = _resized(values[: len(lq) * scale, : lq.shape[1] * scale], *lq.shape[:2])[0]
    target = _unit(lq) if lq.shape[2] == gt.shape[2] else _unit(lq).mean(2, keepdims=True)
    source, target = (
        np.atleast_3d(cv2.GaussianBlur(image, (0, 0), COLOUR_BLUR))[::2, ::2].astype(float)
        for image in (reduced, target)
    )
    terms = np.dstack([source, np.ones(source.shape[:2])]).reshape(-1, gt.shape[2] + 1)
    # The change is fitted, with a ridge, so that colours which the pair lacks stay as they are.
    gram = terms.T @ terms + 1e-6 * len(terms) * np.eye(terms.shape[1])
    fit = np.linalg.solve(gram, terms.T @ (target - source).reshape(len(terms), -1))
    change = values @ fit[:-1].astype(np.float32) + fit[-1].astype(np.float32)
    matched = ((values + change).clip(0, 1) * white).round().astype(gt.dtype)
    return matched, 255 * float(np.abs(change).mean())
