"""Draw a block's feature maps, level by level and aggregated."""

from argparse import ArgumentParser, Namespace

from lmlt_arch.cli.models import add_figure, add_input, models, read_input


def configure(parser: ArgumentParser) -> None:
    add_input(parser)
    add_figure(parser, "features.png", max_pixels=2_000_000)
    parser.add_argument("--block", type=int, default=0, help="counted from 0 (default: 0)")


def run(args: Namespace) -> None:
    from lmlt_arch.analysis import features
    from lmlt_arch.analysis.figures import check_target, save, visible
    from lmlt_arch.analysis.models import common_scale
    from lmlt_arch.upscaling.pixels import as_batch

    check_target(args.out, args.force, [args.image])
    chosen = models(args)
    scale = common_scale(chosen)
    image = read_input(args, args.image, scale if args.downscale else 1)
    maps = [features.feature_maps(model, as_batch(image), args.block) for model in chosen]
    save(features.draw(visible(image), chosen, maps), args.out, args.force)
    print(f"Wrote {args.out}.")
