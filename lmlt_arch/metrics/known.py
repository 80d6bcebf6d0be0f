"""What is known of the usual metrics: their direction, their protocol and the images they need."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from lmlt_arch.common.errors import UserError

DIRECTIONS: dict[str, Literal["higher", "lower"]] = {
    **dict.fromkeys(("psnr", "ssim", "psnr_pt", "ssim_pt", "msssim", "ms_ssim"), "higher"),
    **dict.fromkeys(("lpips", "dists", "niqe", "brisque", "fid", "mae", "mse", "rmse"), "lower"),
    "resnet_distance": "lower",
}
PAPER_METRICS = ("psnr", "ssim")  # on the Y channel, with a border of the scale cropped
TENSOR_SUFFIX = "_pt"  # BasicSR's mark of a metric that takes tensors
_WITHOUT_EFFECT = ("backbone", "device", "input_order")

# The shortest side after cropping, for each metric that compares with a ground truth.
_SIDES = {
    "calculate_psnr": 1,
    "calculate_ssim": 11,
    "calculate_lpips": 31,
    "calculate_dists": 1,
    "calculate_resnet_distance": 1,
}
_NIQE_BLOCK = 96


def short_name(metric_type: str) -> str:
    """Returns "psnr" for calculate_psnr, and for calculate_psnr_pt, which computes the same."""
    return metric_type.lower().removeprefix("calculate_").removesuffix(TENSOR_SUFFIX)


def deviations(
    metric_type: str, arguments: dict[str, Any], defaults: dict[str, Any], scale: int, is_grey: bool
) -> list[str]:
    """Lists how the arguments differ from the metric's defaults, or from the papers' PSNR and SSIM.

    The border of any other metric is left out, since no width is the usual one there.
    """
    given = defaults | arguments
    border = given.pop("crop_border", None)
    found = []
    if short_name(metric_type) in PAPER_METRICS:
        is_on_luma = given.pop("test_y_channel", False)
        if not (is_on_luma or is_grey):
            found.append("RGB")
        if border != scale:
            found.append(f"crop {border or 0}")
    for key, value in sorted(given.items()):
        if key not in _WITHOUT_EFFECT and value != defaults.get(key, ...):
            found.append(str(value) if key == "net" else f"{key} {value}")
    # A heading has these in parentheses, and a slash between two metrics.
    return [re.sub(r"[()/]", " ", text) for text in found]


def needs_ground_truth(metric_type: str) -> bool:
    return metric_type.removesuffix(TENSOR_SUFFIX) in _SIDES


def check_size(name: str, section: dict[str, Any], size: Sequence[int], file: str) -> None:
    """Refuses a result that is too small for the metric of this `name` and `section`."""
    height, width = size[:2]
    needed = _unmet_size(section, height, width)
    if needed:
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
