"""The flags through which the study commands get their networks and their image."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmlt_arch.cli.arguments import add_device, add_force, add_forced, add_imports, add_max_pixels
from lmlt_arch.common.errors import UserError
from lmlt_arch.weights.names import DEFAULT_SCALE, DRAWING, PHOTO

if TYPE_CHECKING:
    from lmlt_arch.images.raster import Pixels
    from lmlt_arch.weights.loading import Loaded


def add_models(parser: ArgumentParser) -> None:
    # Both fill one list, so that the models keep the order in which they were given.
    shared: dict[str, Any] = {"dest": "models", "nargs": "+", "action": "extend", "default": []}
    parser.add_argument(
        "--weights", metavar="FILE", help="checkpoints or published names", **shared
    )
    parser.add_argument(
        "-opt", type=Path, metavar="FILE", help="option files, of any registered network", **shared
    )
    add_forced(parser)
    add_imports(parser)
    parser.add_argument("--label", nargs="+", action="extend", help="a caption for each model")
    add_device(parser)


def models(
    args: Namespace, trained: bool = True, details: Sequence[float] = (), drawing: bool = False
) -> "list[Loaded]":
    """Loads the models that the flags name, and then our own: at each detail, and for drawings."""
    from lmlt_arch.engine.devices import pick_device
    from lmlt_arch.weights.blending import load_blend
    from lmlt_arch.weights.loading import load_network

    if not (args.models or details):
        raise UserError("Name at least one model, with --weights or -opt.")
    found = [
        load_network(None, source, args.force_yml, trained)
        if isinstance(source, Path)
        else load_network(source)
        for source in args.models
    ]
    if details:
        scale = args.scale or (found[0].scale if found else DEFAULT_SCALE)
        if scale not in PHOTO:
            raise UserError(f"--detail: the photo weights upscale by 2 or 4, and not by {scale}.")
        found += [replace(load_blend(PHOTO[scale], d), label=f"Detail {d:g}") for d in details]
        if drawing:
            found.append(replace(load_network(DRAWING[scale]), label="Drawing"))
    if args.label and len(args.label) != len(found):
        raise UserError(f"--label has {len(args.label)} captions for {len(found)} models.")
    device = pick_device(args.device)
    labels = args.label or [model.label for model in found]
    return [
        replace(m, label=text, network=m.network.to(device))
        for m, text in zip(found, labels, strict=True)
    ]


def add_figure(parser: ArgumentParser, default: str, max_pixels: int) -> None:
    add_models(parser)
    parser.add_argument("-o", "--out", type=Path, default=Path(default), help=f"default: {default}")
    add_force(parser)
    add_max_pixels(parser, max_pixels)


def add_patch(parser: ArgumentParser, action: str = "store") -> None:
    parser.add_argument(
        "--patch",
        action=action,
        nargs=2,
        type=int,
        metavar=("X", "Y"),
        help="its top left corner, in output pixels (default: the centre)",
    )


def add_input(parser: ArgumentParser) -> None:
    parser.add_argument("image", type=Path, help="the network's input")
    parser.add_argument(
        "--downscale", action="store_true", help="IMAGE is the ground truth: shrink it first"
    )


def read_input(args: Namespace, file: Path, shrink: int = 1) -> "Pixels":
    """Reads an image as RGB at its own depth. --max-pixels applies to it after shrinking."""
    from lmlt_arch.data.bicubic import downscale
    from lmlt_arch.images.depth import at_white_level
    from lmlt_arch.images.reading import read_image

    pixels = at_white_level(read_image(file, max_pixels=args.max_pixels * shrink**2).rgb())
    if min(pixels.shape[:2]) < shrink:
        raise UserError(f"{file} is too small to shrink by {shrink}.")
    return downscale(pixels, shrink) if shrink > 1 else pixels
