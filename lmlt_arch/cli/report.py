"""Gather finished tests into one table, beside the papers' figures."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.analysis.figures import check_target, save
from lmlt_arch.cli.arguments import add_force
from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import check_outputs, write_atomically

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
    add_force(parser)


def run(args: Namespace) -> None:
    from lmlt_arch.analysis.report.other_papers import read_papers
    from lmlt_arch.analysis.report.runs import gather, rows_of
    from lmlt_arch.analysis.report.table import table

    check_outputs([args.out], args.force, args.papers)
    if args.plot:
        if args.out and args.out.resolve() == args.plot.resolve():
            raise UserError(f"-o and --plot both name {args.out}.")
        check_target(args.plot, args.force)
    rows = rows_of(gather(args.runs), not args.no_built_in)
    others = [row for file in args.papers for row in read_papers(file, rows)]
    printed = {table([row], "csv") for row in rows}  # an earlier report holds these rows too
    others = [row for row in others if table([row], "csv") not in printed]
    if args.plot:
        from lmlt_arch.analysis.report.plot import plot  # a table alone needs no torch

        shown = [row for row in rows if row.ours] + others
        save(plot(shown, args.set, not args.no_built_in), args.plot, args.force)
    style = args.format or STYLES.get(args.out and args.out.suffix.lower(), "markdown")
    text = table(rows + others, style)
    if args.out:
        write_atomically(args.out, text.encode(), args.force)
        print(f"Wrote {args.out}.")
    else:
        print(text, end="")
