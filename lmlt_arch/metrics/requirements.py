"""What the known metrics need of the images that they score."""

from collections.abc import Sequence
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.metrics.protocols import TENSOR_SUFFIX

# The shortest side after cropping, for each metric that compares with a ground truth.
_SIDES = {"calculate_psnr": 1, "calculate_ssim": 11, "calculate_lpips": 31, "calculate_dists": 1}
_NIQE_BLOCK = 96


def needs_ground_truth(metric_type: str) -> bool:
    return metric_type.removesuffix(TENSOR_SUFFIX) in _SIDES


def check_size(name: str, section: dict[str, Any], size: Sequence[int], file: str) -> None:
    """Refuses a result that is too small for the metric of this `name` and `section`."""
    height, width = size[:2]
    if needed := _unmet_size(section, height, width):
        raise UserError(
            f"val.metrics.{name} needs {needed}, and the result for {file} is {width}x{height}."
        )


def _unmet_size(section: dict[str, Any], height: int, width: int) -> str | None:
    side = _SIDES.get(section["type"].removesuffix(TENSOR_SUFFIX))
    border = 2 * section["crop_border"] if isinstance(section.get("crop_border"), int) else 0
    if section["type"] == "calculate_niqe":  # it estimates a covariance over the blocks
        rows, columns = (max(length - border, 0) // _NIQE_BLOCK for length in (height, width))
        smallest = f"{2 * _NIQE_BLOCK + border}x{_NIQE_BLOCK + border}"
        return f"at least {smallest} pixels" if rows * columns < 2 else None
    if side and min(height, width) < side + border:
        return f"sides of {side + border} pixels"
    return None
