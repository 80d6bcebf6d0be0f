"""Draw a block's feature maps, level by level and aggregated."""

from argparse import ArgumentParser, Namespace

from lmlt_arch.cli.models import add_downscale, add_figure, models, read_image


def configure(parser: ArgumentParser) -> None:
    add_figure(parser, "the network's input", "features.png", max_pixels=2_000_000)
    parser.add_argument("--block", type=int, default=0, help="counted from 0 (default: 0)")
    add_downscale(parser)


def run(args: Namespace) -> None:
    from lmlt_arch.analysis import features
    from lmlt_arch.analysis.figures import save
    from lmlt_arch.analysis.models import common_scale
    from lmlt_arch.upscaling.pixels import as_batch

    chosen = models(args)
    scale = common_scale(chosen)
    image = read_image(args, scale if args.downscale else 1)
    maps = [features.feature_maps(model, as_batch(image), args.block) for model in chosen]
    save(features.draw(image, chosen, maps), args.out)
    print(f"Wrote {args.out}.")
