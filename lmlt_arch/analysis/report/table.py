"""Formats the rows as Markdown, LaTeX or CSV."""

import csv
import io
import math
import re
from collections.abc import Callable
from typing import NamedTuple

from tabulate import tabulate

from lmlt_arch.analysis.report import (
    EFFICIENCY,
    HEADS,
    Row,
    data_sets,
    metrics,
    one_line,
    protocol_of,
    without_protocol,
)
from lmlt_arch.metrics.known import DIRECTIONS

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


class _Style(NamedTuple):
    escape: Callable[[str], str]
    plus_minus: str
    marks: tuple[str, str]  # of the best and the second best


def _for_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(c, c) for c in text))  # else a dash


_STYLES = {
    "markdown": _Style(
        lambda text: re.sub(r"([\\`*_|<>\[\]~$&])", r"\\\1", text),
        " \N{PLUS-MINUS SIGN} ",
        ("**%s**", "<ins>%s</ins>"),
    ),
    "latex": _Style(_for_latex, r" $\pm$ ", (r"\textbf{%s}", r"\underline{%s}")),
}


def table(rows: list[Row], style: str, split: bool = False) -> str:
    """With `split`, each metric has a column of its own, as it always has in CSV."""
    sets = data_sets(rows)
    names = metrics(rows)
    rows = sorted(rows, key=lambda row: (row.scale, row.parameters or 0, row.name))
    if style == "csv":
        return _csv(rows, sets, names)
    heads, *body = _grid(rows, sets, names, _STYLES[style], split)
    if style == "markdown":
        return tabulate(body, heads, "github", disable_numparse=True) + "\n"
    lines = [rf"\begin{{tabular}}{{lll{'r' * (len(heads) - 3)}}}", r"\toprule", _line(heads)]
    for index, cells in enumerate(body):
        if index == 0 or rows[index].scale != rows[index - 1].scale:
            lines.append(r"\midrule")
        lines.append(_line(cells))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"]) + "\n"


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _figure(metric: str, value: float) -> str:
    return f"{value:.2f}" if "psnr" in metric.lower() else f"{value:.4f}"


def _efficiency(rows: list[Row]) -> dict[str, tuple[str, float]]:
    return {k: column for k, column in EFFICIENCY.items() if any(k in r.efficiency for r in rows)}


def _leading_heads(rows: list[Row]) -> list[str]:
    return HEADS + [head for head, _ in _efficiency(rows).values()]


def _leading(row: Row, rows: list[Row], escape: Callable[[str], str], missing: str) -> list[str]:
    efficiency = [row.efficiency.get(key, 0) / unit for key, (_, unit) in _efficiency(rows).items()]
    return [
        *(escape(one_line(text)) for text in (row.name, f"x{row.scale}", row.source)),
        f"{row.parameters / 1e3:.0f}" if row.parameters else missing,
        f"{row.multiply_adds / 1e9:.1f}" if row.multiply_adds else missing,
        *(f"{value:.{1 if value >= 10 else 2}f}" if value else missing for value in efficiency),
    ]


def _marks(rows: list[Row], dataset: str, metric: str) -> dict[int, int]:
    """Returns 0 for the best rows and 1 for the second best, by their `id`.

    The rows have one scale. Figures are compared as printed, so that a tie shares its mark.
    """
    lower = (
        any(metric in row.lower_is_better for row in rows)
        or DIRECTIONS.get(without_protocol(metric).lower()) == "lower"
    )
    ranked = [
        row for row in rows if not math.isnan(row.scores.get(dataset, {}).get(metric, math.nan))
    ]
    merits = {
        id(row): float(_figure(metric, row.scores[dataset][metric])) * (-1 if lower else 1)
        for row in ranked
    }
    # A network does not compete with its own paper.
    left_out = set()
    for paper in (row for row in ranked if not row.ours):
        measured = [row for row in ranked if row.ours and row.is_same_network(paper)]
        if len(measured) == 1 and merits[id(paper)] > merits[id(measured[0])]:
            left_out.add(id(measured[0]))
        elif measured:
            left_out.add(id(paper))
    merits = {key: merit for key, merit in merits.items() if key not in left_out}
    podium = sorted(set(merits.values()), reverse=True)[:2] if len(merits) > 1 else []
    return {key: podium.index(merit) for key, merit in merits.items() if merit in podium}


def _columns(
    rows: list[Row], sets: list[str], names: list[str], split: bool
) -> list[tuple[str, list[str]]]:
    """Returns each column's set and metrics. Only metrics of one protocol share a column."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(name if split else protocol_of(name), []).append(name)
    return [
        (dataset, shown)
        for dataset in sets
        for shown in groups.values()
        if any(row.scores.get(dataset, {}).keys() & shown for row in rows)
    ]


def _grid(
    rows: list[Row], sets: list[str], names: list[str], style: _Style, split: bool
) -> list[list[str]]:
    marks = {
        (scale, dataset, metric): _marks([r for r in rows if r.scale == scale], dataset, metric)
        for scale in {row.scale for row in rows}
        for dataset in sets
        for metric in names
    }

    def figure(row: Row, dataset: str, metric: str) -> str:
        value = row.scores[dataset].get(metric)
        if value is None:
            return "-"
        text = _figure(metric, value)
        place = marks[row.scale, dataset, metric].get(id(row))
        if place is not None:
            text = style.marks[place] % text
        spread = row.spreads.get(dataset, {}).get(metric)
        return text if spread is None else text + style.plus_minus + _figure(metric, spread)

    def cell(row: Row, dataset: str, shown: list[str]) -> str:
        if not row.scores.get(dataset, {}).keys() & shown:
            return "-"
        return (" / " if row.spreads else "/").join(figure(row, dataset, m) for m in shown)

    columns = _columns(rows, sets, names, split)
    heads = [style.escape(one_line(f"{name} {'/'.join(shown).upper()}")) for name, shown in columns]
    body = [_leading(r, rows, style.escape, "-") + [cell(r, *c) for c in columns] for r in rows]
    return [_leading_heads(rows) + heads, *body]


def _not_a_formula(text: str) -> str:
    """Escapes text that a spreadsheet would run as a formula."""
    return re.sub(r"^(?=[-=+@])", "'", text)


def _csv(rows: list[Row], sets: list[str], names: list[str]) -> str:
    """Formats the rows with one number in each cell, and no marks for the best."""
    kinds = ["", " sd"] if any(row.spreads for row in rows) else [""]
    columns = [(dataset, metric, kind) for dataset in sets for metric in names for kind in kinds]

    def figure(row: Row, dataset: str, metric: str, kind: str) -> str:
        value = (row.spreads if kind else row.scores).get(dataset, {}).get(metric)
        return "" if value is None else _figure(metric, value)

    heads = [_not_a_formula(one_line(f"{d} {m.upper()}{kind}")) for d, m, kind in columns]
    body = [_leading(r, rows, _not_a_formula, "") + [figure(r, *c) for c in columns] for r in rows]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_leading_heads(rows) + heads, *body])
    return text.getvalue()
