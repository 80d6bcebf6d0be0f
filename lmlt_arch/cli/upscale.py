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
    require_network,
)
from lmlt_arch.images.formats import FORMATS, MAX_PIXELS
from lmlt_arch.upscaling.targets import plan_outputs


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="INPUT", help="images, or folders of them"
    )
    parser.add_argument(
        "-o", "--out", type=Path, required=True, help="a folder, or a file for one image"
    )
    add_network(parser)
    parser.add_argument(
        "--format", type=str.lower, choices=FORMATS, default="png", help="default: png"
    )
    parser.add_argument("--ensemble", action="store_true", help="average eight flips and turns")
    add_max_pixels(parser, MAX_PIXELS)
    add_device(parser)
    add_precision(parser)


def run(args: Namespace) -> int:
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

    network = rebuild(args.weights, args.opt, args.force_yml).network
    model = tune_any(network.to(pick_device(args.device)), args.precision)
    apart = ", each channel on its own" * (picture_channels(model) == 1)
    print(f"Enlarging by {geometry_of(model).scale} with {model.describe()}{apart}.", flush=True)
    failures = 0
    with closing(upscale_files(model, targets, args.ensemble, args.max_pixels)) as outcomes:
        for failure in tqdm(outcomes, total=len(targets), unit="image"):
            if failure:
                tqdm.write(failure, sys.stderr)
                failures += 1
    print(f"Wrote {len(targets) - failures} of {len(targets)} images to {args.out}.")
    return 1 if failures else 0
