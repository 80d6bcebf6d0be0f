"""Gather finished tests into one table, beside the papers' figures."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.common.files import write_atomically

STYLES = {".md": "markdown", ".csv": "csv", ".tex": "latex"}


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "runs",
        nargs="*",
        type=Path,
        default=[Path("results")],
        metavar="DIR",
        help="default: results",
    )
    add("-o", "--out", type=Path, help="write the table here instead of printing it")
    add("--format", choices=list(STYLES.values()), help="default: by the suffix of -o, or markdown")
    add("--plot", type=Path, metavar="FILE", help="also draw PSNR against cost")
    add("--set", metavar="NAME", help="the data set to plot (default: the first)")


def run(args: Namespace) -> None:
    from lmlt_arch.analysis import report, results

    entries = results.gather(args.runs)
    if args.plot:
        results.plot(entries, args.set, args.plot)
    text = report.table(
        entries, args.format or STYLES.get(args.out and args.out.suffix.lower(), "markdown")
    )
    if args.out:
        write_atomically(args.out, text.encode())
        print(f"Wrote {args.out}.")
    else:
        print(text, end="")
