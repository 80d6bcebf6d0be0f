"""Computes the crops that `compare` sets side by side."""

from tqdm import tqdm

from lmlt_arch.analysis.figures import Patch
from lmlt_arch.data.bicubic import bicubic_upscale, downscale
from lmlt_arch.engine.fast_path import accelerate
from lmlt_arch.images.raster import Pixels, Raster
from lmlt_arch.metrics.standard import standard_scores
from lmlt_arch.upscaling.images import upscale_image
from lmlt_arch.upscaling.pixels import upscale_pixels
from lmlt_arch.weights.loading import Loaded

Crops = list[tuple[str, Pixels]]  # with their captions

_CONTEXT = 128  # input pixels around a patch, at least
_GRID = 64  # at which that context starts, so that windows lie as in the whole image


def scored_crops(gt: Pixels, patch: Patch, models: list[Loaded], scale: int, prefix: str) -> Crops:
    """Upscales the bicubic reduction of the ground truth, and prints each score after `prefix`."""
    crops = []

    def add(label: str, pixels: Pixels) -> None:
        psnr, ssim = standard_scores(pixels, gt, scale)
        tqdm.write(f"{prefix}{label}: {psnr:.2f} dB, SSIM {ssim:.4f}")
        crops.append((f"{label}\n{psnr:.2f} dB / {ssim:.4f}", pixels[patch.slices].copy()))

    small = downscale(gt, scale)
    add("Bicubic", bicubic_upscale(small, scale))
    for model in tqdm(models, unit="model", leave=False, disable=None):
        add(model.label, upscale_pixels(accelerate(model.network), small))
    return [*crops, ("Ground truth\nPSNR / SSIM", gt[patch.slices])]


def previews(lq: Raster, measured: bool, patch: Patch, models: list[Loaded], scale: int) -> Crops:
    """Upscales only the patch and its surroundings, in the way that `upscale` would."""
    rows, columns = (_with_context(span, scale) for span in patch.slices)
    part = Raster(lq.pixels[rows, columns].copy())
    within = Patch(patch.left - columns.start * scale, patch.top - rows.start * scale, patch.side)
    crops = [("Bicubic", bicubic_upscale(part.rgb(), scale)[within.slices])]
    for model in tqdm(models, unit="model", leave=False, disable=None):
        upscaled = upscale_image(accelerate(model.network), part.pixels, measured=measured)
        crops.append((model.label, Raster(upscaled[within.slices]).rgb()))
    return crops


def _with_context(span: slice, scale: int) -> slice:
    """Turns a span of the output into a wider one of the input."""
    start = max(span.start // scale - _CONTEXT, 0)
    return slice(start - start % _GRID, span.stop // scale + _CONTEXT)
