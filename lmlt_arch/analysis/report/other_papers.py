"""Other papers' figures, from a CSV file."""

import csv
import io
import re
from pathlib import Path

from lmlt_arch.analysis.report.rows import DISTANCES, HEADS, PAPER, Row, Scores, data_sets, metrics
from lmlt_arch.common.errors import UserError, naming
from lmlt_arch.recipes.table import BENCHMARKS

MAX_BYTES = 1 << 20
_FORM = (
    "Its columns, between commas, are Model, Scale, and any of Source, Params (K), "
    "Mult-adds (G) and scores such as Set5 PSNR or Set5 PSNR/SSIM."
)

Column = tuple[str, list[str], bool]  # a data set, its metrics, and whether these are spreads


def read_papers(path: Path, measured: list[Row]) -> list[Row]:
    """Sets and metrics take the spelling that the measured rows give them."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise UserError(f"--papers: {path} is no file, or is larger than 1 MB.")
    try:
        text = io.StringIO(path.read_text(encoding="utf-8-sig"))
        reader = csv.reader(text, skipinitialspace=True, strict=True)
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except (UnicodeError, csv.Error) as error:
        raise UserError(f"{path} is not a CSV file in UTF-8: {error}.") from None
    (_, heads), *body = [line for line in lines if any(line[1])] or [(0, [])]
    keys = [" ".join(head.lower().split()) for head in heads]
    with naming(path):
        if not ({"model", "scale"} <= set(keys) and body):
            raise UserError(f"It needs a line of headings, and then one for each model. {_FORM}")
        if twice := [
            head for head, key in zip(heads, keys, strict=True) if key and keys.count(key) > 1
        ]:
            raise UserError(f"Two columns are headed {twice[0]}.")
        columns = {
            key: _column(head, measured)
            for head, key in zip(heads, keys, strict=True)
            if key not in ("", *map(str.lower, HEADS))
        }
    rows = []
    for number, cells in body:
        with naming(f"{path}, line {number}"):
            unheaded = [c for i, c in enumerate(cells) if c and not any(keys[i : i + 1])]
            if unheaded:
                raise UserError(f"{unheaded[0]} has no heading. Write decimals with a point.")
            rows.append(_row(dict(zip(keys, cells, strict=False)), columns))
    return rows


def _column(head: str, measured: list[Row]) -> Column:
    sets = {name.lower(): name for name in (*BENCHMARKS, *data_sets(measured))}
    known = {name.lower(): name for name in ("psnr", "ssim", *DISTANCES, *metrics(measured))}
    if head.lower() in sets:
        return sets[head.lower()], [known["psnr"], known["ssim"]], False
    found = re.fullmatch(r"(.+?)\s+(\S+?)(\s+sd)?", re.sub(r"\s*/\s*", "/", head), re.IGNORECASE)
    names = found[2].lower().split("/") if found else []
    if not (found and set(names) <= known.keys()):
        raise UserError(f"The heading {head} is not understood. {_FORM}")
    return sets.get(found[1].lower(), found[1]), [known[name] for name in names], bool(found[3])


def _row(cells: dict[str, str], columns: dict[str, Column]) -> Row:
    scale = re.fullmatch("[xX\N{MULTIPLICATION SIGN}]?([1-9][0-9]?)", cells.get("scale", ""))
    if not (cells.get("model") and scale):
        raise UserError("It needs a model, and a scale such as x4.")
    scores: Scores = {}
    spreads: Scores = {}
    for key, (dataset, names, is_spread) in columns.items():
        parts = cells.get(key, "").split("/")
        if len(parts) > len(names):
            raise UserError(f"{cells[key]} has more figures than its heading, {key}.")
        for metric, part in zip(names, parts, strict=False):
            if (value := _number(part, 1)) is not None:
                (spreads if is_spread else scores).setdefault(dataset, {})[metric] = value
    cost = _number(cells.get("params (k)", ""), 1e3), _number(cells.get("mult-adds (g)", ""), 1e9)
    return Row(cells["model"], int(scale[1]), cells.get("source") or PAPER, *cost, scores, spreads)


def _number(text: str, unit: float) -> float | None:
    if (text := text.strip()) in ("", "-", "\N{EN DASH}", "\N{EM DASH}"):
        return None
    if not re.fullmatch(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text):
        raise UserError(f"{text} is not a plain number, such as 32.19 or 1268.")
    return float(text) * unit
