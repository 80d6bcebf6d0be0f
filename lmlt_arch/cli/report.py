"""Gather finished tests into one table, beside the papers' figures."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.common.errors import UserError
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
    add(
        "--papers",
        type=Path,
        action="append",
        default=[],
        metavar="CSV",
        help="add other papers' figures (may be repeated)",
    )
    add("--no-built-in", action="store_true", help="leave out LMLT's and ESCANet's printed figures")


def run(args: Namespace) -> None:
    from lmlt_arch.analysis.report.other_papers import read_papers
    from lmlt_arch.analysis.report.runs import gather, rows_of
    from lmlt_arch.analysis.report.table import table

    if args.out and args.out.resolve() in map(Path.resolve, args.papers):
        raise UserError(f"{args.out} is an input. Use another -o.")
    rows = rows_of(gather(args.runs), not args.no_built_in)
    others = [row for file in args.papers for row in read_papers(file, rows)]
    if args.plot:
        from lmlt_arch.analysis.report.plot import plot  # a table alone needs no torch

        plot([row for row in rows if row.ours] + others, args.set, not args.no_built_in, args.plot)
    style = args.format or STYLES.get(args.out and args.out.suffix.lower(), "markdown")
    text = table(rows + others, style)
    if args.out:
        write_atomically(args.out, text.encode())
        print(f"Wrote {args.out}.")
    else:
        print(text, end="")
