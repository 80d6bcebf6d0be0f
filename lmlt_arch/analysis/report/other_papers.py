"""Reads other papers' figures from a CSV file that a spreadsheet or `report` has saved."""

import csv
import io
import re
import sys
import unicodedata
from pathlib import Path

from lmlt_arch.analysis.report import (
    EFFICIENCY,
    HEADS,
    PAPER,
    Row,
    Scores,
    data_sets,
    metrics,
    without_protocol,
)
from lmlt_arch.common.errors import UserError, error_context
from lmlt_arch.data.layout import BENCHMARKS
from lmlt_arch.metrics.known import DIRECTIONS

MAX_BYTES = 1 << 20
_FORM = (
    "Its columns are Model, Scale, and any of Source, Params (K), Mult-adds (G) and scores such "
    "as Set5 PSNR or Set5 PSNR/SSIM."
)
_NUMBER = re.compile(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?|-?inf|nan")
_METRIC = r"[^\s/(][^\s/]*(?: \([^()]*\))?"  # a word, and perhaps its protocol
_EMPTY = ("", "-", "n/a", "N/A", "\N{EN DASH}", "\N{EM DASH}")
_EFFICIENCY_KEYS = {head.lower(): (key, unit) for key, (head, unit) in EFFICIENCY.items()}

Column = tuple[str, list[str], bool]  # a data set, its metrics, and whether these are spreads
Line = tuple[int, list[str]]  # its number in the file, and its cells


def read_papers(path: Path, measured: list[Row]) -> list[Row]:
    """Returns the file's rows. Sets and metrics are spelled as in the `measured` rows."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise UserError(f"--papers: {path} is no file, or is larger than 1 MB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{path} is not a CSV file in UTF-8: {error}.") from None
    with error_context(path):
        delimiter, heads, body = _table(text)
        columns = _columns(heads, body, measured, path)
    keys = list(map(_key, heads))
    rows = []
    for number, cells in body:
        with error_context(f"{path}, line {number}"):
            unheaded = [c for i, c in enumerate(cells) if c and not any(keys[i : i + 1])]
            if unheaded:
                raise UserError(f"{unheaded[0]} has no heading. Write decimals with a point.")
            rows.append(_row(dict(zip(keys, cells, strict=False)), columns, delimiter))
    return rows


def _key(head: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", head).lower().split())


def _table(text: str) -> tuple[str, list[str], list[Line]]:
    """Returns the delimiter, the headings and the lines below them, and skips any title above."""
    for delimiter in ",;\t":
        lines = []
        fault = None
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            for cells in reader:
                # `report` puts a ' before what a spreadsheet would take for a formula.
                cells = [re.sub("^'(?=[-=+@])", "", cell.strip()) for cell in cells]
                lines += [(reader.line_num, cells)] if any(cells) else []
        except csv.Error as error:
            fault = error
        for index, (_, cells) in enumerate(lines):
            if {"model", "scale"} <= set(map(_key, cells)):
                if fault:
                    raise UserError(f"It is not a CSV file: {fault}.")
                body = lines[index + 1 :]
                if body:
                    return delimiter, cells, body
    raise UserError(f"It needs a line of headings, and then one for each model. {_FORM}")


def _columns(
    heads: list[str], body: list[Line], measured: list[Row], path: Path
) -> dict[str, Column]:
    """Returns the columns of scores by their key, and tells the user which others are skipped."""
    keys = list(map(_key, heads))
    columns = {}
    further = []
    twice = [head for head in heads if head and keys.count(_key(head)) > 1]
    if twice:
        raise UserError(f"Two columns are headed {twice[0]}.")
    for index, head in enumerate(heads):
        if keys[index] not in ("", *map(str.lower, HEADS), *_EFFICIENCY_KEYS):
            figures = (cell for _, cells in body for cell in cells[index : index + 1] if cell)
            is_our_own = heads[: len(HEADS)] == HEADS and all(map(_NUMBER.fullmatch, figures))
            column = _column(head, measured, is_our_own)
            if column:
                columns[keys[index]] = column
            else:
                further.append(head)
    if further:
        print(f"{path}: these columns are not used: {', '.join(further)}.", file=sys.stderr)
    return columns


def _column(head: str, measured: list[Row], is_our_own: bool) -> Column | None:
    """Parses a heading. In `report`'s own CSV, any last word in capitals is a metric."""
    sets = {name.lower(): name for name in (*BENCHMARKS, *data_sets(measured))}
    known = {name.lower(): name for name in (*DIRECTIONS, *metrics(measured))}
    if head.lower() in sets:
        return sets[head.lower()], [known["psnr"], known["ssim"]], False
    bare = re.sub(r"\s*/\s*", "/", re.sub(r"\s*\((dB|Y)\)", "", head))
    pattern = rf"(.+?)\s+({_METRIC}(?:/{_METRIC})*)(\s+sd)?"
    found = re.fullmatch(pattern, bare, re.IGNORECASE)
    if not found:
        return None
    names = found[2].lower().split("/")
    is_known = all(name in known or without_protocol(name) in known for name in names)
    if is_known or (is_our_own and found[2].isupper()):
        dataset = sets.get(found[1].lower(), found[1])
        return dataset, [known.get(name, name) for name in names], bool(found[3])
    if found[1].lower() in sets:  # a mistyped metric
        raise UserError(f"The heading {head} is not understood. {_FORM}")
    return None


def _row(cells: dict[str, str], columns: dict[str, Column], delimiter: str) -> Row:
    scale = re.fullmatch("[xX\N{MULTIPLICATION SIGN}]?([1-9][0-9]?)", cells.get("scale", ""))
    if not (cells.get("model") and scale):
        raise UserError("It needs a model, and a scale such as x4.")
    scores: Scores = {}
    spreads: Scores = {}
    for key, (dataset, names, is_spread) in columns.items():
        cell = cells.get(key, "")
        parts = [] if cell in _EMPTY else cell.split("/")
        if len(parts) > len(names):
            raise UserError(f"{cells[key]} has more figures than its heading, {key}.")
        for metric, part in zip(names, parts, strict=False):
            value = _number(part)
            if value is not None:
                (spreads if is_spread else scores).setdefault(dataset, {})[metric] = value
    parameters = _cost(cells.get("params (k)", ""), 1e3, delimiter)
    multiply_adds = _cost(cells.get("mult-adds (g)", ""), 1e9, delimiter)
    source = cells.get("source") or PAPER
    efficiency = {}
    for head, (key, unit) in _EFFICIENCY_KEYS.items():
        cost = _cost(cells.get(head, ""), unit, delimiter)
        if cost:
            efficiency[key] = cost
    costs = parameters, multiply_adds
    return Row(
        cells["model"], int(scale[1]), source, *costs, scores, spreads, efficiency=efficiency
    )


def _cost(text: str, unit: float, delimiter: str) -> float | None:
    """Parses a cost, and refuses a number such as 1,268 that could be thousands or decimals."""
    if re.fullmatch(rf"[1-9][0-9]{{0,2}}[,{'.' if delimiter == ';' else ''}][0-9]{{3}}", text):
        raise UserError(f"{text} may mean thousands or decimals. Write it like 1268 or 1.27.")
    value = _number(text)
    return None if value is None else value * unit


def _number(text: str) -> float | None:
    text = text.strip()
    if text in _EMPTY:
        return None
    if not _NUMBER.fullmatch(text.replace(",", ".")):
        raise UserError(f"{text} is not a plain number, such as 32.19 or 1268.")
    return float(text.replace(",", "."))
