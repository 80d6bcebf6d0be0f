"""Draw a sheet of the pairs that an option file makes from photos, or write its validation set."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.cli.arguments import add_force, add_forced, positive
from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import check_outputs, write_atomically
from lmlt_arch.images.formats import format_of

MAX_PAIRS = 200


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-opt", type=Path, required=True, metavar="FILE", help="one with a DamagedPhotoDataset")
    add("-o", "--out", type=Path, required=True, help="an image, or a new folder for a whole set")
    add(
        "--set",
        metavar="KEY",
        help="under `datasets` (default: the first that degrades its photos)",
    )
    add("--pairs", type=positive, default=24, metavar="N", help="on the sheet (default: 24)")
    add_force(parser)
    add_forced(parser)


def run(args: Namespace) -> None:
    if args.pairs > MAX_PAIRS:
        raise UserError(f"A sheet takes at most {MAX_PAIRS} pairs.")
    if args.out.suffix and not format_of(args.out):
        raise UserError(f"{args.out}: name a sheet like pairs.png, or a folder without a suffix.")
    check_outputs([args.out] if args.out.suffix else [], args.force)

    from lmlt_arch.analysis import pair_sheet

    dataset, seed = pair_sheet.dataset_of(args.opt, args.force_yml, args.set)
    for note in dataset.notes:
        print(f"Warning: {note}")
    if args.out.suffix:
        write_atomically(
            args.out, pair_sheet.sheet(dataset, seed, args.pairs, args.out), args.force
        )
        print(f"Wrote {args.out}. Each pair shows the input, upscaled, and then its ground truth.")
    else:
        pair_sheet.write_set(dataset, args.out)
        print(f"Wrote {len(dataset):,} pairs to {args.out}, in HR and LR.")
