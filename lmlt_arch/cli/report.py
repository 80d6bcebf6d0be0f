"""Gather finished tests into one table, beside the papers' figures."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmlt_arch.analysis.figures import check_target, save
from lmlt_arch.cli.arguments import add_device, add_force, add_imports, positive, size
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
    add("--split", action="store_true", help="give each metric a column of its own")
    add("--latency", action="store_true", help="measure latency, peak memory and activations now")
    add("--size", type=size, metavar="WxH", help="the input to time (default: for 1280x720 out)")
    add("--rounds", type=positive, default=7, metavar="N", help="of timing (default: 7)")
    add_device(parser)
    add_imports(parser)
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
    if args.size and not args.latency:
        raise UserError("--size is the input that --latency times, so it needs that flag.")
    runs = gather(args.runs)
    if args.latency:
        from lmlt_arch.analysis.report.efficiency import describe, with_efficiency
        from lmlt_arch.engine.devices import pick_device

        method = args.size, args.rounds, pick_device(args.device)
        print(describe(*method), file=sys.stderr, flush=True)
        runs = with_efficiency(runs, *method)
    rows = rows_of(runs, not args.no_built_in)
    others = [row for file in args.papers for row in read_papers(file, rows)]

    def printed(row: Any) -> str:
        return table([replace(row, efficiency={})], "csv")

    own = set(map(printed, rows))  # an earlier report holds these rows too
    others = [row for row in others if printed(row) not in own]
    if args.plot:
        from lmlt_arch.analysis.report.plot import plot  # a table alone needs no torch

        shown = [row for row in rows if row.ours] + others
        save(plot(shown, args.set, not args.no_built_in), args.plot, args.force)
    style = args.format or STYLES.get(args.out and args.out.suffix.lower(), "markdown")
    text = table(rows + others, style, args.split)
    if args.out:
        write_atomically(args.out, text.encode(), args.force)
        print(f"Wrote {args.out}.")
    else:
        print(text, end="")
