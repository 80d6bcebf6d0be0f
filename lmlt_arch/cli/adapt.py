"""Give a trained network another scale, or more blocks, without training."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from lmlt_arch.cli.arguments import add_device, add_force, add_max_pixels, positive
from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import check_outputs, write_atomically
from lmlt_arch.data.layout import SCALES
from lmlt_arch.images.formats import MAX_PIXELS

if TYPE_CHECKING:
    from lmlt_arch.images.raster import Pixels


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", required=True, help="a checkpoint, or a name like ESCANet_Base_x3")
    add("-o", "--out", type=Path, required=True, help="NAME.pth or NAME.safetensors")
    add("--scale", type=int, choices=SCALES, metavar="S", help="1 to 8")
    add("--data", nargs="+", type=Path, metavar="PHOTOS", help="clean images, or folders of them")
    add("--passes", type=positive, default=3, metavar="N", help="over the photos (default: 3)")
    add("--blocks", type=positive, metavar="N", help="grow to this many, with the same output")
    add_force(parser)
    add_max_pixels(parser, MAX_PIXELS)
    add_device(parser)


def run(args: Namespace) -> None:
    if bool(args.scale) != bool(args.data) or not (args.scale or args.blocks):
        raise UserError("Give --scale with --data, or --blocks, or all three.")
    if args.out.suffix.lower() not in (".pth", ".safetensors"):
        raise UserError(f"{args.out} must be a file that ends in .pth or .safetensors.")

    from tqdm import tqdm

    from lmlt_arch.adapting.last_layer import LastLayer
    from lmlt_arch.adapting.resizing import deepened
    from lmlt_arch.engine.devices import pick_device
    from lmlt_arch.families import family_of_class
    from lmlt_arch.families.family import scale_of
    from lmlt_arch.images.finding import images_in
    from lmlt_arch.weights.checkpoints import ADAPTED, encode_checkpoint
    from lmlt_arch.weights.finding import weights_file
    from lmlt_arch.weights.input_range import input_range_of
    from lmlt_arch.weights.loading import load_network

    notes: list[str] = []
    files = images_in(args.data or [], notes)
    for note in notes:
        print(note, file=sys.stderr)
    weights = weights_file(args.weights)
    check_outputs([args.out], args.force, [weights])
    loaded = load_network(weights)
    device = pick_device(args.device)
    family = family_of_class(type(loaded.network))
    if loaded.network_g or not (family and family.last_layer):
        raise UserError(f"Only LMLT and ESCANet themselves can be adapted, not {args.weights}.")
    scaling = input_range_of(loaded.network)
    if args.scale and scaling.normalizes:
        raise UserError(
            f"--scale cannot adapt {args.weights}, as it was trained with mean and std."
        )
    network = loaded.network.to("cpu" if device.type == "mps" else device)  # it has no float64
    origin = f"from x{scale_of(network)} with {len(family.blocks(network))} blocks"
    if args.blocks:
        network = deepened(family, network, args.blocks)
    if args.scale:
        solver = LastLayer(family, network, args.scale)
        for index in range(1, args.passes + 1):
            bar = tqdm(files, f"Pass {index} of {args.passes}", unit="image", disable=None)
            solver.fit(_read(bar, args.max_pixels))
        network = solver.network
    content = encode_checkpoint(
        network.state_dict(), args.out, scaling.as_record() | {ADAPTED: origin}
    )
    write_atomically(args.out, content, args.force)
    sizes = f"x{scale_of(network)} with {len(family.blocks(network))} blocks"
    print(f"Wrote {args.out}: {family.name} {sizes}, adapted {origin}.")


def _read(files: Iterable[Path], max_pixels: int) -> "Iterator[Pixels]":
    from lmlt_arch.images.depth import at_white_level
    from lmlt_arch.images.reading import read_image

    return (at_white_level(read_image(file, max_pixels=max_pixels).opaque()) for file in files)
