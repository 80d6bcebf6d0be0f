"""Make truth images and their standard bicubic inputs from photos, or convert your own pairs."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import some
from lmlt_arch.data.layout import SCALES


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
        "--tiles", action="store_true", help="write LMDBs of PNG sub-images, for stock loaders"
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
        help="their names, as in an option file, if not NAME or NAMEx2",
    )
    parser.add_argument(
        "--keep-depth", action="store_true", help="keep grey as grey, and 16 bits as 16"
    )
    parser.add_argument("--force", action="store_true", help="replace an earlier result")


def run(args: Namespace) -> int:
    from lmlt_arch.data.own_pairs import convert_pairs
    from lmlt_arch.data.prepare import prepare

    if args.inputs:
        if len(args.sources) > 1 or args.tiles:
            raise UserError("--inputs goes with one folder or LMDB of truths, and without --tiles.")
        pairs = (args.sources[0], args.inputs, args.out, args.scale, args.filename_tmpl)
        outcome = convert_pairs(*pairs, args.force, args.keep_depth)
    elif args.filename_tmpl:
        raise UserError("--filename_tmpl names your own inputs, so it needs --inputs.")
    else:
        scales, as_lmdb = args.scale or [2, 3, 4], args.lmdb or args.tiles
        outcome = prepare(
            args.sources, args.out, scales, as_lmdb, args.force, args.tiles, args.keep_depth
        )
    for line in outcome.passed_over:
        print(line, file=sys.stderr)
    for note, files in outcome.notes.items():
        print(f"{note}: {some(files)}")
    print(f"Wrote {outcome.written:,} images to {', '.join(map(str, outcome.outputs))}.")
    if outcome.failures:
        print(*outcome.failures, f"Left out: {len(outcome.failures)}.", sep="\n", file=sys.stderr)
    return 1 if outcome.failures else 0
