"""Finished tests in one table, and their quality against their cost."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from lmlt_arch.analysis.figures import ACCENT, new_figure

Scores = dict[str, dict[str, float]]  # by data set, then by metric


@dataclass(frozen=True)
class Entry:
    name: str
    scale: int
    parameters: int
    multiply_adds: int | None
    scores: Scores
    paper: Scores


def _cell(metric: str, value: float | None, missing: str) -> str:
    return (
        missing if value is None else f"{value:.2f}" if "psnr" in metric.lower() else f"{value:.4f}"
    )


def _grid(entries: list[Entry], one_value_per_cell: bool) -> list[list[str]]:
    sets = list(dict.fromkeys(name for entry in entries for name in entry.scores))
    metrics = list(dict.fromkeys(m for entry in entries for s in entry.scores.values() for m in s))
    groups = [[metric] for metric in metrics] if one_value_per_cell else [metrics]
    missing = "" if one_value_per_cell else "-"
    columns = [(name, group) for name in sets for group in groups]
    heads = [f"{name} {'/'.join(group).upper()}" for name, group in columns]
    rows = [["Model", "Scale", "Source", "Params (K)", "Mult-adds (G)", *heads]]
    for entry in sorted(entries, key=lambda entry: (entry.scale, entry.parameters, entry.name)):
        cost = f"{entry.multiply_adds / 1e9:.1f}" if entry.multiply_adds else missing
        for source, scores in (("measured", entry.scores), ("paper", entry.paper)):
            if any(scores.values()):
                cells = [
                    "/".join(_cell(m, scores[name].get(m), missing) for m in group)
                    if name in scores
                    else missing
                    for name, group in columns
                ]
                rows.append(
                    [
                        entry.name,
                        f"x{entry.scale}",
                        source,
                        f"{entry.parameters / 1e3:.0f}",
                        cost,
                        *cells,
                    ]
                )
    return rows


def table(entries: list[Entry], style: str) -> str:
    rows = _grid(entries, one_value_per_cell=style == "csv")
    if style == "csv":
        text = io.StringIO()
        # A spreadsheet would run a name that starts like a formula.
        guarded = ([re.sub(r"^(?=[=+@]|-\D)", "'", cell) for cell in row] for row in rows)
        csv.writer(text, lineterminator="\n").writerows(guarded)
        return text.getvalue()
    if style == "markdown":
        rows = [[re.sub(r"([\\`*_|<>\[\]~$&])", r"\\\1", cell) for cell in row] for row in rows]
        return tabulate(rows[1:], rows[0], "github", disable_numparse=True) + "\n"
    lines = [
        " & ".join("".join(_LATEX.get(c, c) for c in cell) for cell in row) + r" \\" for row in rows
    ]
    start = rf"\begin{{tabular}}{{lll{'r' * (len(rows[0]) - 3)}}}"
    body = [start, r"\toprule", lines[0], r"\midrule", *lines[1:], r"\bottomrule", r"\end{tabular}"]
    return "\n".join(body) + "\n"


_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # after a line break, these would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def psnr(scores: Scores, dataset: str) -> float | None:
    return next((v for name, v in scores.get(dataset, {}).items() if "psnr" in name.lower()), None)


def _name_points(axes: Any, points: list[tuple[float, float, str, str]]) -> None:
    """Labels keep a line apart, as variants of one network lie nearly on top of each other."""
    (low, high), indent = axes.get_ylim(), 0.07 * axes.get_xlim()[1]
    line, height = 0.045 * (high - low), low
    for y, x, name, colour in sorted(points):
        height = max(y, height + line)
        leader = {
            "arrowstyle": "-",
            "color": colour,
            "linewidth": 0.4,
            "relpos": (0, 0.5),
            "shrinkB": 4,
        }
        style = {"fontsize": 7, "color": colour, "va": "center", "arrowprops": leader}
        axes.annotate(name, (x, y), (x + indent, height), **style)
    axes.set_ylim(low, max(high, height + line))


def draw(entries: list[Entry], published: list[Entry], dataset: str) -> Any:
    """A panel per scale: the runs, over the figures that the papers print for their sizes."""
    scales = sorted({entry.scale for entry in entries})
    figure = new_figure(3.5 * len(scales), 3.1)
    for axes, scale in zip(figure.subplots(1, len(scales), squeeze=False)[0], scales, strict=True):
        series = (
            ("Papers", [(e, psnr(e.paper, dataset)) for e in published], "0.45", "none"),
            ("Measured", [(e, psnr(e.scores, dataset)) for e in entries], ACCENT, ACCENT),
        )
        names = []
        for label, points, colour, fill in series:
            shown = [
                (y, (e.multiply_adds or 0) / 1e9, e.name, colour)
                for e, y in points
                if y and e.scale == scale
            ]
            if shown:
                ys, xs, *_ = zip(*shown, strict=True)
                area = 45 if fill == "none" else 16
                axes.scatter(xs, ys, area, facecolor=fill, edgecolor=colour, label=label)
            names += shown
        axes.margins(0.14)
        axes.set_xlim(0, axes.get_xlim()[1] * 1.25)
        _name_points(axes, names)
        axes.set(title=f"{dataset} \N{MULTIPLICATION SIGN}{scale}", ylabel="PSNR (dB)")
        axes.set_xlabel("Multiply-adds for a 1280\N{MULTIPLICATION SIGN}720 output (G)")
        axes.set_axisbelow(True)
        axes.grid(color="0.92")
        axes.legend(loc="lower right", fontsize=8)  # framed, or its marks read as data
    return figure
