"""Describes how a metric is set up, so that only scores of one protocol are compared."""

import re
from typing import Any

PAPER_METRICS = ("psnr", "ssim")  # on the Y channel, with a border of the scale cropped
TENSOR_SUFFIX = "_pt"  # BasicSR's mark of a metric that takes tensors
_WITHOUT_EFFECT = ("backbone", "device", "input_order")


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
