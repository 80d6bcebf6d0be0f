"""PSNR and SSIM as super-resolution papers measure them."""

import numpy as np

from lmlt_arch.images.raster import Pixels


def standard_scores(result: Pixels, gt: Pixels, scale: int) -> tuple[float, float]:
    """Scores a grey or RGB image on the Y channel, with a border of `scale` pixels cropped."""
    from basicsr.metrics import calculate_psnr, calculate_ssim  # BasicSR imports this file

    levels = (image[..., ::-1] / (np.iinfo(image.dtype).max / 255) for image in (result, gt))
    arguments = (*levels, scale, "HWC", True)
    return float(calculate_psnr(*arguments)), float(calculate_ssim(*arguments))
