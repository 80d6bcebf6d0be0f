"""Formats the rows as Markdown, LaTeX or CSV."""

import csv
import io
import math
import re
from collections.abc import Callable
from typing import NamedTuple

from tabulate import tabulate

from lmlt_arch.analysis.report import EFFICIENCY, HEADS, Row, data_sets, metrics, one_line
from lmlt_arch.metrics import DIRECTIONS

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
    sets, names = data_sets(rows), metrics(rows)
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


def _podium(rows: list[Row], scale: int, dataset: str, metric: str) -> list[str]:
    """Returns the two best figures at this scale as printed, so that a tie shares its mark."""
    values = [row.scores.get(dataset, {}).get(metric) for row in rows if row.scale == scale]
    printed = [_figure(metric, v) for v in values if v is not None and not math.isnan(v)]
    lower = (
        any(metric in row.lower_is_better for row in rows)
        or DIRECTIONS.get(metric.lower()) == "lower"
    )
    return sorted(set(printed), key=float, reverse=not lower)[:2] if len(printed) > 1 else []


def _grid(
    rows: list[Row], sets: list[str], names: list[str], style: _Style, split: bool
) -> list[list[str]]:
    podiums = {
        (scale, dataset, metric): _podium(rows, scale, dataset, metric)
        for scale in {row.scale for row in rows}
        for dataset in sets
        for metric in names
    }

    def figure(row: Row, dataset: str, metric: str) -> str:
        if (value := row.scores[dataset].get(metric)) is None:
            return "-"
        text, podium = _figure(metric, value), podiums[row.scale, dataset, metric]
        text = style.marks[podium.index(text)] % text if text in podium else text
        spread = row.spreads.get(dataset, {}).get(metric)
        return text if spread is None else text + style.plus_minus + _figure(metric, spread)

    def cell(row: Row, dataset: str, shown: list[str]) -> str:
        if dataset not in row.scores:
            return "-"
        return (" / " if row.spreads else "/").join(figure(row, dataset, m) for m in shown)

    columns = [(dataset, names) for dataset in sets]
    if split:
        columns = [
            (d, [m]) for d in sets for m in names if any(m in r.scores.get(d, ()) for r in rows)
        ]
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
