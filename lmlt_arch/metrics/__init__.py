"""What we add to the metrics of BasicSR. `DIRECTIONS` says which way each known one improves."""

from typing import Literal

DIRECTIONS: dict[str, Literal["higher", "lower"]] = {
    **dict.fromkeys(("psnr", "ssim", "psnr_pt", "ssim_pt", "msssim", "ms_ssim"), "higher"),
    **dict.fromkeys(("lpips", "dists", "niqe", "brisque", "fid", "mae", "mse", "rmse"), "lower"),
}
