"""Keeps a GeoTIFF's place on the map when it is resized."""

from typing import Any

import numpy as np

GeoTags = dict[int, Any]

_PIXEL_SCALE = 33550
_TIE_POINTS = 33922
_TRANSFORMATION = 34264
_KEYS = 34735
# Each tag, with its type as tifffile writes it.
GEO_TAGS = dict.fromkeys((_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, 34736), "d")
GEO_TAGS |= {_KEYS: "H", 34737: "s"}
_PIXEL_IS_POINT = [1025, 0, 1, 2]  # the key which says that coordinates count from pixel centres


def resized_geo(tags: GeoTags, across: float, down: float) -> GeoTags:
    """Returns the tags with which the resized image covers the same ground."""
    resized = dict(tags)
    factors = np.array([across, down])
    from_centres = _PIXEL_IS_POINT in np.reshape(tags.get(_KEYS, ()), (-1, 4)).tolist()
    shift = (factors - 1) / 2 * from_centres  # a new coordinate is old * factor + shift
    if _PIXEL_SCALE in tags:
        scale = np.array(tags[_PIXEL_SCALE], float)
        scale[:2] /= factors
        resized[_PIXEL_SCALE] = scale.tolist()
    if _TIE_POINTS in tags:
        points = np.array(tags[_TIE_POINTS], float).reshape(-1, 6)
        points[:, :2] = points[:, :2] * factors + shift
        resized[_TIE_POINTS] = points.ravel().tolist()
    if _TRANSFORMATION in tags:
        matrix = np.array(tags[_TRANSFORMATION], float).reshape(4, 4)
        matrix[:, :2] /= factors
        matrix[:, 3] -= matrix[:, :2] @ shift
        resized[_TRANSFORMATION] = matrix.ravel().tolist()
    return resized


def is_well_formed(tags: GeoTags) -> bool:
    try:
        resized_geo(tags, 1, 1)
    except (ValueError, TypeError, IndexError):
        return False
    return all(isinstance(value, str) == (GEO_TAGS[tag] == "s") for tag, value in tags.items())
