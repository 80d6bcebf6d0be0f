"""Describes how a metric is set up, so that only scores of one protocol are compared."""

import re
from typing import Any

TENSOR_SUFFIX = "_pt"  # BasicSR's mark of a metric that takes tensors
_WITHOUT_EFFECT = ("backbone", "device", "input_order")


def short_name(metric_type: str) -> str:
    """Returns "psnr" for calculate_psnr, and for calculate_psnr_pt, which computes the same."""
    return metric_type.lower().removeprefix("calculate_").removesuffix(TENSOR_SUFFIX)


def deviations(
    metric_type: str, arguments: dict[str, Any], defaults: dict[str, Any], scale: int, is_grey: bool
) -> list[str]:
    """Lists how the arguments differ from the usual ones.

    Those are the metric's defaults, except that papers take PSNR and SSIM on the Y channel, and
    that a border which has no default is as wide as the scale.
    """
    given = defaults | arguments
    usual = {"crop_border": scale} | defaults
    found = []
    if short_name(metric_type) in ("psnr", "ssim"):
        is_on_luma = given.pop("test_y_channel", False)
        if not (is_on_luma or is_grey):
            found.append("RGB")
    for key, value in sorted(given.items()):
        if key not in _WITHOUT_EFFECT and value != usual.get(key, ...):
            words = {"crop_border": f"crop {value}", "net": str(value)}
            found.append(words.get(key, f"{key} {value}"))
    # A heading has these in parentheses, and a slash between two metrics.
    return [re.sub(r"[()/]", " ", text) for text in found]
