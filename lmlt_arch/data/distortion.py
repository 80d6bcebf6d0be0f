"""Measures the shifts that a homography leaves in a pair, and fits a lens's distortion to them."""

from dataclasses import dataclass

import numpy as np

from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels

MIN_POINTS = 40  # that the fit needs: three for each of its coefficients
_POINTS = 600
_WINDOW = 21  # pixels that are matched around each point
_TERMS = 14


def local_shifts(lq: Pixels, gt: Pixels) -> tuple[np.ndarray, np.ndarray]:
    """Returns corners of the input as (x, y), and how far from each the ground truth shows it.

    Both images are grey floats of the same size.
    """
    source = _local_contrast(lq)
    target = _local_contrast(gt)
    inside = np.zeros_like(source)
    inside[_WINDOW // 2 : -(_WINDOW // 2), _WINDOW // 2 : -(_WINDOW // 2)] = 1
    spacing = max(np.sqrt(source.size / _POINTS) / 2, 4)
    points = cv2.goodFeaturesToTrack(target, _POINTS, 0.02, spacing, mask=inside, blockSize=7)
    if points is None:
        return np.empty((0, 2)), np.empty((0, 2))
    window = (_WINDOW, _WINDOW)
    moved, found, _ = cv2.calcOpticalFlowPyrLK(source, target, points, None, winSize=window)
    back, _, _ = cv2.calcOpticalFlowPyrLK(target, source, moved, None, winSize=window)
    points, moved, back = (each.reshape(-1, 2).astype(float) for each in (points, moved, back))
    is_sure = (found.ravel() == 1) & (np.hypot(*(back - points).T) < 0.5)
    return points[is_sure], (moved - points)[is_sure]


def _local_contrast(image: Pixels) -> Pixels:
    """Returns 8 bits in which neither exposure nor vignetting shows."""
    detail = cv2.GaussianBlur(image, (0, 0), 1) - cv2.GaussianBlur(image, (0, 0), 6)
    spread = max(float(np.percentile(np.abs(detail), 99)), 1e-12)
    return (128 + 100 * detail / spread).round().clip(0, 255).astype(np.uint8)


@dataclass(frozen=True)
class Distortion:
    """Shifts that are quadratic in the position, plus the two radial terms of a lens."""

    centre: np.ndarray  # (x, y), in pixels of the input
    coefficients: np.ndarray

    @classmethod
    def none(cls, shape: tuple[int, ...]) -> "Distortion":
        return cls(np.array(shape[1::-1]) / 2, np.zeros(_TERMS))

    def shifts(self, points: np.ndarray) -> np.ndarray:
        return self._terms(points) @ self.coefficients

    def refined(self, points: np.ndarray, remaining: np.ndarray) -> "Distortion":
        """Adds the fit of these shifts. Points far from it, as on a moving object, count little."""
        terms = self._terms(points)
        weights = np.ones(len(points))
        for _ in range(6):
            weighted = (terms * weights[:, None, None]).reshape(-1, _TERMS)
            # The ridge keeps the fit small where the image has no corners.
            gram = weighted.T @ terms.reshape(-1, _TERMS) + 1e-5 * weights.sum() * np.eye(_TERMS)
            change = np.linalg.solve(gram, weighted.T @ remaining.ravel())
            errors = np.hypot(*(remaining - terms @ change).T)
            weights = 1 / (1 + (errors / (2 * np.median(errors) + 0.02)) ** 2)
        return Distortion(self.centre, self.coefficients + change)

    def _terms(self, points: np.ndarray) -> np.ndarray:
        """Returns (points, 2, terms): what each coefficient adds across and down."""
        relative = (points - self.centre) / np.hypot(*self.centre)
        x, y = relative.T
        quadratic = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=1)
        terms = np.zeros((len(points), 2, _TERMS))
        terms[:, 0, :6] = terms[:, 1, 6:12] = quadratic
        squared_radius = (x * x + y * y)[:, None]
        terms[..., 12] = relative * squared_radius
        terms[..., 13] = relative * squared_radius**2
        return terms
