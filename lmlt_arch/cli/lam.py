"""Draw which input pixels a patch of the output depends on."""

from argparse import ArgumentParser, Namespace

from lmlt_arch.cli.models import add_figure, add_input, add_patch, models, read_input


def configure(parser: ArgumentParser) -> None:
    add_input(parser)
    add_figure(parser, "lam.png", max_pixels=512 * 512)
    add_patch(parser)


def run(args: Namespace) -> None:
    from lmlt_arch.analysis import lam
    from lmlt_arch.analysis.figures import Patch, check_target, save, visible
    from lmlt_arch.analysis.models import common_scale
    from lmlt_arch.images.raster import Raster

    check_target(args.out, args.force, [args.image])
    chosen = models(args)
    scale = common_scale(chosen)
    pixels = read_input(args, args.image, scale if args.downscale else 1)
    image = pixels / Raster(pixels).white
    patch = Patch.within(len(image) * scale, image.shape[1] * scale, lam.PATCH_SIDE, args.patch)
    maps = []
    for model in chosen:
        maps.append(lam.as_map(lam.attribute(model.network, image, patch, model.label)))
        remark = "" if maps[-1].any() else " (meaningless: nothing that the patch sees has detail)"
        print(
            f"{model.label}: diffusion index {lam.diffusion_index(maps[-1]):.2f}{remark}",
            flush=True,
        )
    save(lam.draw(visible(pixels) / 255, patch, chosen, maps), args.out, args.force)
    print(f"Wrote {args.out}.")
