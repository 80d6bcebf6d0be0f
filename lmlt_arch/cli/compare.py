"""Draw crops of bicubic and each model side by side: scored on ground truth, or of your input."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from lmlt_arch.cli.arguments import positive, share
from lmlt_arch.cli.models import add_figure, add_patch, models, read_input
from lmlt_arch.common.errors import UserError, error_context
from lmlt_arch.images.formats import MAX_PIXELS
from lmlt_arch.weights.names import DEFAULT_SCALE, PHOTO

if TYPE_CHECKING:
    from lmlt_arch.analysis.compare import Comparison
    from lmlt_arch.weights.loading import Loaded

MAX_IMAGES = 20  # more would not fit a page, or a PNG
USUAL_DETAILS = (0.0, 0.5, 1.0)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "images",
        nargs="+",
        type=Path,
        metavar="IMAGE",
        help="ground truth, whose bicubic reduction the models get. Repeat --patch for each",
    )
    parser.add_argument(
        "--lq", action="store_true", help="IMAGE is the low-resolution input: upscale it as it is"
    )
    add_figure(parser, "compare.png", MAX_PIXELS)
    parser.add_argument(
        "--detail",
        type=share,
        nargs="+",
        action="extend",
        default=[],
        metavar="D",
        help="add our photo weights at each detail (default with --lq and no model: 0 0.5 1, "
        "and the drawing weights)",
    )
    parser.add_argument(
        "--scale",
        type=int,
        choices=PHOTO,
        help=f"of those photo weights (default: that of the other models, or {DEFAULT_SCALE})",
    )
    add_patch(parser, action="append")
    parser.add_argument(
        "--patch-size",
        type=positive,
        metavar="N",
        help="in output pixels (default: 64, or 320 with --lq)",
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
    shows_ours = args.lq and not (args.models or args.detail)
    chosen = models(args, details=USUAL_DETAILS if shows_ours else args.detail, drawing=shows_ours)
    scale = common_scale(chosen)
    if args.scale not in (None, scale):
        raise UserError(f"--scale is {args.scale}, but {chosen[0].label} upscales by {scale}.")
    prepare = _of_input if args.lq else _of_ground_truth
    pairs = zip(args.images, corners, strict=True)
    # Every image is read and checked before any network runs.
    jobs = [prepare(args, file, corner, chosen, scale) for file, corner in pairs]
    comparisons = [job() for job in jobs]
    save(compare.draw(comparisons), args.out, args.force)
    print(f"Wrote {args.out}.")


def _of_ground_truth(
    args: Namespace, file: Path, corner: list[int] | None, chosen: "list[Loaded]", scale: int
) -> "Callable[[], Comparison]":
    from lmlt_arch.analysis.compare import Comparison
    from lmlt_arch.analysis.crops import scored_crops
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
    title = _title(file, scale)
    prefix = f"{title}, " if len(args.images) > 1 else ""
    return lambda: Comparison(title, gt, patch, scored_crops(gt, patch, chosen, scale, prefix))


def _of_input(
    args: Namespace, file: Path, corner: list[int] | None, chosen: "list[Loaded]", scale: int
) -> "Callable[[], Comparison]":
    from lmlt_arch.analysis.compare import CROP_PIXELS, Comparison
    from lmlt_arch.analysis.crops import previews
    from lmlt_arch.analysis.figures import Patch
    from lmlt_arch.images.measured import is_measured
    from lmlt_arch.images.reading import read_header, read_image

    lq = read_image(file, max_pixels=args.max_pixels)
    measured = is_measured([lq.pixels], read_header(file).measured)
    h, w = (side * scale for side in lq.pixels.shape[:2])
    with error_context(file):
        patch = Patch.within(h, w, args.patch_size or min(CROP_PIXELS, h, w), corner)

    def compute() -> Comparison:
        crops = previews(lq, measured, patch, chosen, scale)
        return Comparison(_title(file, scale), lq.rgb(), patch, crops, scale)

    return compute


def _title(file: Path, scale: int) -> str:
    return f"{file.stem} (\N{MULTIPLICATION SIGN}{scale})"
