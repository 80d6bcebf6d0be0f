"""Enlarge image files and folders."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path

from lmlt_arch.cli.arguments import (
    add_device,
    add_max_pixels,
    add_network,
    add_precision,
    positive,
    require_network,
)
from lmlt_arch.common.errors import UserError
from lmlt_arch.images.formats import FORMATS, MAX_PIXELS
from lmlt_arch.upscaling.targets import plan_outputs
from lmlt_arch.weights.own import DEFAULT_SCALE, PHOTO


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="INPUT", help="images, or folders of them"
    )
    parser.add_argument(
        "-o", "--out", type=Path, required=True, help="a folder, or a file for one image"
    )
    add_network(parser)
    parser.add_argument(
        "--scale",
        type=positive,
        metavar="S",
        help=f"without --weights, picks our photo weights: 2 or 4 (default: {DEFAULT_SCALE})",
    )
    parser.add_argument(
        "--format", type=str.lower, choices=FORMATS, default="png", help="default: png"
    )
    parser.add_argument("--ensemble", action="store_true", help="average eight flips and turns")
    add_max_pixels(parser, MAX_PIXELS)
    add_device(parser)
    add_precision(parser)


def run(args: Namespace) -> int:
    if args.weights is None and args.opt is None:
        if args.scale not in (None, *PHOTO):
            raise UserError(
                f"The photo weights enlarge by 2 or 4. For {args.scale}, give --weights."
            )
        args.weights = PHOTO[args.scale or DEFAULT_SCALE]
    require_network(args)
    notes: list[str] = []
    targets = plan_outputs(args.inputs, args.out, f".{args.format}", notes)
    for note in notes:
        print(note, file=sys.stderr)

    from tqdm import tqdm

    from lmlt_arch.engine.derived import tune_any
    from lmlt_arch.engine.devices import pick_device
    from lmlt_arch.engine.geometry import geometry_of
    from lmlt_arch.plugin.rebuilding import rebuild
    from lmlt_arch.upscaling.files import upscale_files
    from lmlt_arch.upscaling.pixels import picture_channels

    rebuilt = rebuild(args.weights, args.opt, args.force_yml)
    scale = geometry_of(rebuilt.network).scale
    if args.scale not in (None, scale):
        raise UserError(f"--scale is {args.scale}, but {rebuilt.name} enlarges by {scale}.")
    model = tune_any(rebuilt.network.to(pick_device(args.device)), args.precision)
    apart = ", each channel on its own" * (picture_channels(model) == 1)
    print(f"Weights: {rebuilt.label}.")
    print(f"Enlarging by {scale} with {model.describe()}{apart}.", flush=True)
    failures = 0
    with closing(upscale_files(model, targets, args.ensemble, args.max_pixels)) as outcomes:
        for failure in tqdm(outcomes, total=len(targets), unit="image"):
            if failure:
                tqdm.write(failure, sys.stderr)
                failures += 1
    print(f"Wrote {len(targets) - failures} of {len(targets)} images to {args.out}.")
    return 1 if failures else 0
