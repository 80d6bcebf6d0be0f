"""Which way the known metrics improve."""

from typing import Literal

DIRECTIONS: dict[str, Literal["higher", "lower"]] = {
    **dict.fromkeys(("psnr", "ssim", "psnr_pt", "ssim_pt", "msssim", "ms_ssim"), "higher"),
    **dict.fromkeys(("lpips", "dists", "niqe", "brisque", "fid", "mae", "mse", "rmse"), "lower"),
}
