"""Copy the networks, their loss and their option files into a BasicSR fork."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.common.files import write_texts


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("fork", type=Path, metavar="FORK_DIR", help="the top of its checkout")
    parser.add_argument("--dry-run", action="store_true", help="only say what would be written")
    parser.add_argument("--force", action="store_true", help="overwrite files that differ")


def run(args: Namespace) -> None:
    from lmlt_arch.plugin.install import plan_installation

    installation = plan_installation(args.fork)
    written = write_texts(installation.files, force=args.force, dry_run=args.dry_run)
    for path in written:
        print(f"{'Would write' if args.dry_run else 'Wrote'} {path}")
    if not written:
        print("Everything is already in place.")
    print(*installation.notes, installation.next_step, sep="\n")
