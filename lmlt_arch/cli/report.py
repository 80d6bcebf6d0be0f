"""Gather finished tests into one table, beside the papers' figures."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from lmlt_arch.analysis import report
from lmlt_arch.analysis.figures import check_target, save
from lmlt_arch.common.errors import UserError, nearest
from lmlt_arch.common.files import write_atomically
from lmlt_arch.plugin import scores
from lmlt_arch.plugin.options.components import build_network
from lmlt_arch.recipes.papers import paper_scores
from lmlt_arch.recipes.table import PUBLISHED
from lmlt_arch.weights.cost import count_parameters, multiply_adds, paper_input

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
    entries = [
        _read(file) for file in dict.fromkeys(f for folder in args.runs for f in _find(folder))
    ]
    if args.plot:
        _plot(entries, args.set, args.plot)
    text = report.table(
        entries, args.format or STYLES.get(args.out and args.out.suffix.lower(), "markdown")
    )
    if args.out:
        write_atomically(args.out, text.encode())
        print(f"Wrote {args.out}.")
    else:
        print(text, end="")


def _find(folder: Path) -> list[Path]:
    """Runs that a later one moved aside count only when they are named."""
    files = [
        f
        for f in sorted(folder.rglob(scores.FILE))
        if "_archived_" not in str(f.relative_to(folder))
    ]
    if not files:
        raise UserError(f"There is no finished test in {folder}. Run `basicsr test` first.")
    return files


def _read(file: Path) -> report.Entry:
    try:
        return TypeAdapter(report.Entry).validate_json(file.read_bytes())
    except ValidationError:
        raise UserError(f"{file} is damaged, or was not written by `basicsr test`.") from None


def _plot(entries: list[report.Entry], dataset: str | None, path: Path) -> None:
    check_target(path)
    sets = list(dict.fromkeys(name for entry in entries for name in entry.scores))
    dataset = dataset or sets[0]
    entries = [e for e in entries if e.multiply_adds and report.psnr(e.scores, dataset)]
    if not entries:
        raise UserError(f"No run has a PSNR on {dataset}. {nearest(dataset, sets)}")
    published = []
    for name, recipe in PUBLISHED.items():
        if any(entry.scale == recipe.scale for entry in entries):
            network = build_network(recipe.network_g)
            cost = count_parameters(network), multiply_adds(network, *paper_input(recipe.scale))
            label = name.rpartition("_")[0].replace("_", "-")
            published.append(report.Entry(label, recipe.scale, *cost, {}, paper_scores(name)))
    save(report.draw(entries, published, dataset), path)
