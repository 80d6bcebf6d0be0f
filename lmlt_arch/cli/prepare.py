"""Make truth images and their standard bicubic inputs from photos."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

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
        default=[2, 3, 4],
        metavar="S",
        help="2 to 8 (default: 2 3 4)",
    )
    parser.add_argument(
        "--lmdb", action="store_true", help="write sub-images to LMDB, for training"
    )
    parser.add_argument("--force", action="store_true", help="replace an earlier result")


def run(args: Namespace) -> int:
    from lmlt_arch.data.prepare import prepare

    outcome = prepare(args.sources, args.out, args.scale, args.lmdb, args.force)
    for line in outcome.passed_over:
        print(line, file=sys.stderr)
    for note, files in outcome.notes.items():
        print(f"{note}: {some(files)}")
    print(f"Wrote {outcome.written:,} images to {', '.join(map(str, outcome.outputs))}.")
    if outcome.failures:
        print(*outcome.failures, f"Left out: {len(outcome.failures)}.", sep="\n", file=sys.stderr)
    return 1 if outcome.failures else 0
