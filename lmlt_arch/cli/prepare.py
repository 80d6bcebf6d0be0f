"""Make a data set from photos, with standard bicubic inputs, or convert your own pairs."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from lmlt_arch.cli.arguments import add_force, add_max_pixels
from lmlt_arch.common.errors import UserError, first_few
from lmlt_arch.data.layout import SCALES
from lmlt_arch.images.formats import MAX_PREPARED_PIXELS

if TYPE_CHECKING:
    from lmlt_arch.data.alignment import Aligner
    from lmlt_arch.data.publishing import Outcome


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", type=Path, metavar="SRC", help="images, or folders of them"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--scale",
        nargs="+",
        type=int,
        choices=SCALES,
        metavar="S",
        help="1 to 8 (default: 2 3 4)",
    )
    parser.add_argument(
        "--lmdb", action="store_true", help="write LMDBs, the fast form for training"
    )
    parser.add_argument(
        "--tiles", action="store_true", help="write LMDBs of PNG sub-images, for upstream loaders"
    )
    parser.add_argument(
        "--inputs",
        nargs="+",
        type=Path,
        metavar="DIR",
        help="your own inputs for SRC, a folder or LMDB for each scale: convert the pairs to LMDBs",
    )
    parser.add_argument(
        "--filename_tmpl",
        metavar="TEXT",
        help="their names, as in '{}_blurred' (default: detected)",
    )
    parser.add_argument(
        "--filename_tmpl_gt", metavar="TEXT", help="the ground truth's, as in '{}_sharp'"
    )
    parser.add_argument(
        "--register", action="store_true", help="warp each ground truth onto its input"
    )
    parser.add_argument(
        "--match-colours", action="store_true", help="give each ground truth its input's colours"
    )
    parser.add_argument(
        "--crop",
        action=BooleanOptionalAction,
        help="crop the ground truth in folders to the scales (default: except for a benchmark)",
    )
    parser.add_argument(
        "--keep-depth",
        action=BooleanOptionalAction,
        default=True,
        help="keep grey as grey and 16 bits as 16, which is the default, or else write 8-bit RGB",
    )
    add_max_pixels(parser, MAX_PREPARED_PIXELS)
    add_force(parser)


def _write(args: Namespace, aligner: "Aligner | None") -> "Outcome":
    from lmlt_arch.data.naming import PLAIN, Templates
    from lmlt_arch.data.own_pairs import convert_pairs
    from lmlt_arch.data.prepare import prepare

    if args.inputs:
        if len(args.sources) > 1 or args.tiles or not args.keep_depth:
            raise UserError(
                "--inputs goes with one folder or LMDB of ground truth, "
                "and without --tiles or --no-keep-depth."
            )
        templates = Templates(args.filename_tmpl_gt or PLAIN, args.filename_tmpl or PLAIN)
        pairs = (args.sources[0], args.inputs, args.out, args.scale, templates, aligner)
        return convert_pairs(*pairs, args.force, args.max_pixels)
    if args.filename_tmpl or args.filename_tmpl_gt or aligner:
        raise UserError(
            "--filename_tmpl, --filename_tmpl_gt, --register and --match-colours are for your own "
            "pairs, so each needs --inputs."
        )
    scales = args.scale or [2, 3, 4]
    as_lmdb = args.lmdb or args.tiles
    settings = (args.force, args.tiles, args.keep_depth, args.max_pixels, args.crop)
    return prepare(args.sources, args.out, scales, as_lmdb, *settings)


def run(args: Namespace) -> int:
    from lmlt_arch.data.alignment import Aligner
    from lmlt_arch.images.reading import pillow_limit

    aligner = (
        Aligner(args.register, args.match_colours) if args.register or args.match_colours else None
    )
    with pillow_limit(args.max_pixels):
        outcome = _write(args, aligner)
    if aligner:
        for line in aligner.findings():
            print(line)
    for line in outcome.skipped_notes:
        print(line, file=sys.stderr)
    for note, files in outcome.notes.items():
        print(f"{note}: {first_few(files)}")
    print(f"Wrote {outcome.written:,} images to {', '.join(map(str, outcome.outputs))}.")
    if outcome.failures:
        print(*outcome.failures, f"Left out: {len(outcome.failures)}.", sep="\n", file=sys.stderr)
    return 1 if outcome.failures else 0
