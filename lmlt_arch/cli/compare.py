"""Draw upscaled crops of bicubic, each model and the ground truth, with their scores."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from lmlt_arch.cli.arguments import positive
from lmlt_arch.cli.models import add_figure, add_patch, models, read_input
from lmlt_arch.common.errors import UserError, error_context
from lmlt_arch.images.formats import MAX_PIXELS

if TYPE_CHECKING:
    from lmlt_arch.analysis.compare import Comparison
    from lmlt_arch.weights.loading import Loaded

MAX_IMAGES = 20  # more would not fit a page, or a PNG


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "images",
        nargs="+",
        type=Path,
        metavar="IMAGE",
        help="ground truth, whose bicubic reduction the models get. Repeat --patch for each",
    )
    add_figure(parser, "compare.png", MAX_PIXELS)
    add_patch(parser, action="append")
    parser.add_argument(
        "--patch-size", type=positive, metavar="N", help="in output pixels (default: 64)"
    )


def run(args: Namespace) -> None:
    from lmlt_arch.analysis import compare
    from lmlt_arch.analysis.figures import check_target, save
    from lmlt_arch.analysis.models import common_scale

    check_target(args.out, args.force, args.images)
    count = len(args.images)
    corners = args.patch or [None]
    corners = corners[-1:] * count if 1 in (count, len(corners)) else corners
    if count > MAX_IMAGES:
        raise UserError(f"A figure takes at most {MAX_IMAGES} images, and these are {count}.")
    if len(corners) != count:
        raise UserError(f"Give --patch once, or once for each of the {count} images.")
    chosen = models(args)
    scale = common_scale(chosen)
    pairs = zip(args.images, corners, strict=True)
    comparisons = [_unscored(args, file, corner, chosen, scale) for file, corner in pairs]
    for comparison in comparisons:
        _score(comparison, chosen, scale, f"{comparison.title}, " if count > 1 else "")
    save(compare.draw(comparisons), args.out, args.force)
    print(f"Wrote {args.out}.")


def _unscored(
    args: Namespace, file: Path, corner: list[int] | None, chosen: "list[Loaded]", scale: int
) -> "Comparison":
    from lmlt_arch.analysis.compare import Comparison
    from lmlt_arch.analysis.figures import Patch
    from lmlt_arch.data.bicubic import trim
    from lmlt_arch.images.raster import is_grey

    gt = trim(read_input(args, file), scale)
    if all(model.channels == 1 for model in chosen) and is_grey(gt):  # as `test` scores it
        gt = gt[..., :1]
    h, w = gt.shape[:2]
    if min(h, w) < 2 * scale + 11:
        raise UserError(f"{file} is too small: SSIM needs sides of {2 * scale + 11} pixels.")
    with error_context(file):
        patch = Patch.within(h, w, args.patch_size or min(64, h, w), corner)
    return Comparison(f"{file.stem} (\N{MULTIPLICATION SIGN}{scale})", gt, patch, [])


def _score(comparison: "Comparison", chosen: "list[Loaded]", scale: int, prefix: str) -> None:
    from tqdm import tqdm

    from lmlt_arch.analysis.compare import Result
    from lmlt_arch.data.bicubic import bicubic_upscale, downscale
    from lmlt_arch.engine.fast_path import accelerate
    from lmlt_arch.images.raster import Pixels
    from lmlt_arch.metrics.standard import standard_scores
    from lmlt_arch.upscaling.pixels import upscale_pixels

    def add(label: str, pixels: Pixels) -> None:
        psnr, ssim = standard_scores(pixels, comparison.gt, scale)
        tqdm.write(f"{prefix}{label}: {psnr:.2f} dB, SSIM {ssim:.4f}")
        comparison.results.append(Result(label, pixels[comparison.patch.slices].copy(), psnr, ssim))

    small = downscale(comparison.gt, scale)
    add("Bicubic", bicubic_upscale(small, scale))
    for model in tqdm(chosen, unit="model", leave=False, disable=None):
        add(model.label, upscale_pixels(accelerate(model.network), small))
