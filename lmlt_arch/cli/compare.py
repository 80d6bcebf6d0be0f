"""Draw enlarged crops of bicubic, each model and the truth, with their scores."""

from argparse import ArgumentParser, Namespace

from lmlt_arch.cli.arguments import positive
from lmlt_arch.cli.models import add_figure, add_patch, models, read_image
from lmlt_arch.common.errors import UserError
from lmlt_arch.images.formats import MAX_PIXELS


def configure(parser: ArgumentParser) -> None:
    add_figure(parser, "the truth: the models get its bicubic reduction", "compare.png", MAX_PIXELS)
    add_patch(parser)
    parser.add_argument(
        "--patch-size", type=positive, metavar="N", help="in output pixels (default: 64)"
    )


def run(args: Namespace) -> None:
    from tqdm import tqdm

    from lmlt_arch.analysis import compare
    from lmlt_arch.analysis.figures import Patch, save
    from lmlt_arch.analysis.models import common_scale
    from lmlt_arch.data.bicubic import downscale, enlarge, trim
    from lmlt_arch.engine.tuned import tunable, tune
    from lmlt_arch.images.pictures import Pixels
    from lmlt_arch.plugin.scores import standard_scores
    from lmlt_arch.upscaling.pixels import upscale_pixels

    chosen = models(args)
    scale = common_scale(chosen)
    truth = trim(read_image(args), scale)
    h, w = truth.shape[:2]
    if min(h, w) < 2 * scale + 11:
        raise UserError(f"{args.image} is too small: SSIM needs sides of {2 * scale + 11} pixels.")
    patch = Patch.within(h, w, args.patch_size or min(64, h, w), args.patch)
    small = downscale(truth, scale)

    def scored(label: str, pixels: Pixels) -> compare.Result:
        psnr, ssim = standard_scores(pixels, truth, scale)
        tqdm.write(f"{label}: {psnr:.2f} dB, SSIM {ssim:.4f}")
        return compare.Result(label, pixels, psnr, ssim)

    results = [scored("Bicubic", enlarge(small, scale))]
    for model in tqdm(chosen, unit="model", leave=False, disable=None):
        network = tune(model.network) if tunable(model.network) else model.network
        results.append(scored(model.label, upscale_pixels(network, small)))
    save(
        compare.draw(truth, f"{args.image.stem} (\N{MULTIPLICATION SIGN}{scale})", patch, results),
        args.out,
    )
    print(f"Wrote {args.out}.")
