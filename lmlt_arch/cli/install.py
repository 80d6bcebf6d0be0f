"""Copy the networks into a BasicSR fork, with their loss and option files, or into ComfyUI."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.cli.arguments import add_imports
from lmlt_arch.common.files import write_files


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="the top of the fork or of ComfyUI"
    )
    parser.add_argument(
        "--network",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="networks of your own to take along into a fork",
    )
    add_imports(parser)
    parser.add_argument("--dry-run", action="store_true", help="only say what would be written")
    parser.add_argument("--force", action="store_true", help="overwrite files that differ")


def run(args: Namespace) -> None:
    from lmlt_arch.plugin.install import plan_installation

    installation = plan_installation(args.folder, args.network)
    written = write_files(installation.files, force=args.force, dry_run=args.dry_run)
    for path in written:
        print(f"{'Would write' if args.dry_run else 'Wrote'} {path}")
    if not written:
        print("Everything is already in place.")
    print(*installation.notes, installation.next_step, sep="\n")
