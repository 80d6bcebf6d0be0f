"""Warps a ground-truth image onto its input, by a homography and a lens's distortion."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lmlt_arch.common.errors import UserError
from lmlt_arch.data.distortion import MIN_POINTS, Distortion, local_shifts
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels

ALIKE = 0.8  # the least correlation of a registered pair
FEATURE_SIDE = 1024  # larger images are reduced to this for finding features
LANCZOS_REACH = 4
MIN_SIDE = 8  # of what both images show, in pixels of the input
MIN_ZOOM = 0.7  # of the scale. A ground truth with less would be blurred by its own upscaling
MAX_SIDE = 32_766  # OpenCV's limit for warping
_NODE_SPACING = 8  # in pixels. A warp is computed at such nodes, and interpolated between them

Matrix = np.ndarray  # a homography
Box = tuple[int, int, int, int]  # top, bottom, left and right, in the input


class Registered(NamedTuple):
    gt: Pixels
    lq: Pixels
    # Both are in pixels of the new ground truth.
    moved: float  # on average
    remaining: float | None  # at the worst tenth of the input's corners, if it has enough


@dataclass(frozen=True)
class _Warp:
    homography: Matrix  # from the input's pixels to the ground truth's
    distortion: Distortion

    def to_gt(self, points: np.ndarray) -> np.ndarray:
        return _mapped(self.homography, points + self.distortion.shifts(points))

    def applied(self, gt: Pixels, box: Box, scale: int) -> Pixels:
        """Returns the ground truth of that part of the input, `scale` times as large."""
        top, bottom, left, right = box
        height = (bottom - top) * scale
        width = (right - left) * scale
        # One node lies outside each edge, so that nothing is extrapolated.
        rows, columns = (
            (np.arange(-1, side // _NODE_SPACING + 2) + 0.5) * _NODE_SPACING / scale - 0.5
            for side in (height, width)
        )
        nodes = np.dstack(np.meshgrid(columns + left, rows + top))
        at_nodes = self.to_gt(nodes.reshape(-1, 2)).reshape(nodes.shape).astype(np.float32)
        between = cv2.resize(at_nodes, None, fx=_NODE_SPACING, fy=_NODE_SPACING)
        sources = between[_NODE_SPACING:, _NODE_SPACING:][:height, :width]
        return cv2.remap(gt, sources, None, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT)


def zoom_between(gt: Pixels, lq: Pixels) -> float:
    """Returns how much larger the ground truth shows the scene. Without features, sizes tell."""
    return _zoom_of(next(_starts(as_unit(gt).mean(2), as_unit(lq).mean(2))), lq.shape)


def _zoom_of(homography: Matrix, lq_shape: tuple[int, ...]) -> float:
    around = np.array(lq_shape[1::-1]) / 2 + [(0, 0), (1, 0), (0, 1)]
    centre, *steps = _mapped(homography, around)
    return float(np.sqrt(abs(np.linalg.det(steps - centre))))


def registered(gt: Pixels, lq: Pixels, scale: int, file: str) -> Registered:
    """Returns the part that both images show."""
    if max(*gt.shape[:2], scale * max(lq.shape[:2])) > MAX_SIDE:
        raise UserError(f"Cannot register {file}: the limit is {MAX_SIDE:,} pixels a side.")
    grey_gt = as_unit(gt).mean(2)
    grey_lq = as_unit(lq).mean(2)
    different = UserError(f"Cannot register {file}: it and its input do not show the same thing.")
    homography = _homography(grey_gt, grey_lq, scale)
    if homography is None:
        raise different
    zoom = _zoom_of(homography, lq.shape)
    if zoom < MIN_ZOOM * scale:
        raise UserError(
            f"Cannot register {file} at x{scale}: it shows the scene only {zoom:.2g} times as "
            "large as its input does."
        )
    warp = _Warp(homography, Distortion.none(lq.shape))
    box = _shared_box(warp, gt.shape, lq.shape)
    if box is None:
        raise different
    warp, remaining = _with_distortion(warp, _antialiased(grey_gt, zoom), grey_lq, box)
    box = _shared_box(warp, gt.shape, lq.shape)
    if box is None:
        raise different
    # Lanczos overshoots at saturated parts, which would raise the set's white level.
    warped = warp.applied(_antialiased(gt, zoom / scale), box, scale).clip(0, gt.max())
    top, bottom, left, right = box
    grid = np.mgrid[left : right - 1 : 9j, top : bottom - 1 : 9j].reshape(2, -1).T
    moves = warp.to_gt(grid) - _mapped(_resizing(scale, scale), grid)
    return Registered(
        gt=np.atleast_3d(warped),
        lq=lq[top:bottom, left:right],
        moved=float(np.hypot(*moves.T).mean()),
        remaining=None if remaining is None else remaining * scale,
    )


def _antialiased(image: Pixels, reduction: float) -> Pixels:
    """Blurs an image that is about to be reduced by much, as a warp does not."""
    if reduction < 1.25:
        return image
    return cv2.GaussianBlur(image, (0, 0), 0.4 * np.sqrt(reduction**2 - 1))


def _with_distortion(warp: _Warp, gt: Pixels, lq: Pixels, box: Box) -> tuple[_Warp, float | None]:
    """Refines the warp for as long as that clearly helps. Also returns the shift that remains."""
    top, bottom, left, right = box
    best = warp
    least = None
    for _ in range(5):
        points, shifts = local_shifts(lq[top:bottom, left:right], warp.applied(gt, box, 1))
        if len(points) < MIN_POINTS:
            break
        remaining = float(np.percentile(np.hypot(*shifts.T), 90))
        if least is not None and remaining > 0.8 * least:
            break
        best = warp
        least = remaining
        warp = replace(warp, distortion=warp.distortion.refined(points + (left, top), shifts))
    return best, least


def as_unit(pixels: Pixels) -> Pixels:
    return pixels.astype(np.float32) / np.iinfo(pixels.dtype).max


def _resizing(across: float, down: float) -> Matrix:
    """Maps the centres of pixels as resizing does."""
    return np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]])


def _resized(image: Pixels, height: int, width: int) -> tuple[Pixels, Matrix]:
    """Also returns the way back from the result's pixels to the image's."""
    back = _resizing(image.shape[1] / width, len(image) / height)
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA), back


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
    from_points, from_features = _features(lq)
    to_points, to_features = _features(gt)
    if min(len(from_points), len(to_points)) > 1:
        nearest = cv2.BFMatcher().knnMatch(from_features, to_features, k=2)
        pairs = [(a.queryIdx, a.trainIdx) for a, b in nearest if a.distance < 0.75 * b.distance]
        if len(pairs) >= 8:
            sources, targets = np.transpose(pairs)
            affine, fits = cv2.estimateAffinePartial2D(from_points[sources], to_points[targets])
            if affine is not None and fits.sum() >= 5:
                yield np.vstack([affine, [0, 0, 1]])
    yield _resizing(gt.shape[1] / lq.shape[1], len(gt) / len(lq))


def _features(image: Pixels) -> tuple[np.ndarray, np.ndarray]:
    factor = min(FEATURE_SIDE / max(image.shape), 1)
    small, back = _resized(image, *(max(round(side * factor), 1) for side in image.shape))
    levels = cv2.normalize(small, small.copy(), 0, 255, cv2.NORM_MINMAX).astype(np.uint8)
    places, features = cv2.SIFT.create(2000).detectAndCompute(levels, None)
    points = np.array([place.pt for place in places])
    return _mapped(back, points) if len(points) else points, features


def _shared_box(warp: _Warp, gt_shape: tuple[int, ...], lq_shape: tuple[int, ...]) -> Box | None:
    """Returns a box of the input all of whose pixels the ground truth shows too."""
    near = LANCZOS_REACH
    far_y, far_x = (side - 1 - LANCZOS_REACH for side in gt_shape[:2])
    # Each edge of the ground truth as points, since a lens bends it.
    across = np.linspace(near, far_x, 17)
    down = np.linspace(near, far_y, 17)
    edges = ((across, near), (across, far_y), (near, down), (far_x, down))
    points = np.concatenate([np.column_stack(np.broadcast_arrays(x, y)) for x, y in edges])
    distorted = _mapped(np.linalg.inv(warp.homography), points)
    points = distorted
    for _ in range(5):  # a fixed point inverts the distortion, which holds only inside the input
        points = distorted - warp.distortion.shifts(points.clip(0, lq_shape[1::-1]))
    x, y = points.T.reshape(2, 4, -1)
    top = int(np.ceil(max(*y[0], 0)))
    bottom = int(min(*y[1] + 1, lq_shape[0]))
    left = int(np.ceil(max(*x[2], 0)))
    right = int(min(*x[3] + 1, lq_shape[1]))
    return (top, bottom, left, right) if min(bottom - top, right - left) >= MIN_SIDE else None
