"""Finds finished tests, and joins those that differ only in their seed."""

import math
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lmlt_arch.analysis.report import ADAPTED, MEASURED, PAPER, Row, Scores
from lmlt_arch.common.errors import UserError
from lmlt_arch.metrics.known import PAPER_METRICS
from lmlt_arch.recipes.table import SCORES_FILE

_ARCHIVED = re.compile(r".+_archived_[0-9]{8}_[0-9]{6}(_[0-9]+)?", re.DOTALL)


@dataclass(frozen=True)
class Run:
    name: str
    scale: int
    parameters: int
    multiply_adds: int | None
    scores: Scores
    paper: Scores
    self_ensemble: bool = False
    lower_is_better: frozenset[str] = frozenset()
    experiment: str | None = None
    seed: int | None = None
    adapted: str | None = None
    unfinished: dict[str, int] | None = None
    nonstandard: dict[str, str] = field(default_factory=dict)
    protocols: dict[str, str] = field(default_factory=dict)
    borders: dict[str, Any] = field(default_factory=dict)
    white_levels: dict[str, int] = field(default_factory=dict)
    recipe: str | None = None
    network_g: dict[str, Any] = field(default_factory=dict)
    weights: str = ""
    efficiency: dict[str, float] = field(default_factory=dict)  # `report` measures it


def gather(folders: list[Path]) -> list[Run]:
    runs = {file.resolve(): run for folder in folders for file, run in _find(folder).items()}
    return list(runs.values())


def _find(folder: Path) -> dict[Path, Run]:
    """Finds the tests in a folder. An archived one counts until its successor has finished."""
    runs = {}
    superseded = {}
    for file in sorted(folder.rglob(SCORES_FILE)):
        moved = {part for part in file.relative_to(folder).parts if _ARCHIVED.fullmatch(part)}
        try:
            run = TypeAdapter(Run).validate_json(file.read_bytes())
        except ValidationError:
            if moved:
                continue
            raise UserError(f"{file} is corrupt, or was not written by `basicsr test`.") from None
        if moved <= {run.name}:
            runs[file] = run
        elif moved == {file.parent.name} and _has_no_scores(file.parent.with_name(run.name)):
            superseded[file.parent.with_name(run.name)] = file, run  # names sort by their date
    for place, (file, run) in superseded.items():
        print(f"The test in {place} has not finished, so {file} counts.", file=sys.stderr)
        runs[file] = run
    if not runs:
        raise UserError(f"There is no finished test in {folder}. Run `basicsr test` first.")
    return runs


def _has_no_scores(folder: Path) -> bool:
    return folder.is_dir() and not (folder / SCORES_FILE).exists()


def _with_remarks(name: str, remarks: list[str]) -> str:
    return f"{name} ({', '.join(remarks)})" if remarks else name


def _with_own_columns(run: Run, runs: list[Run]) -> Run:
    """Renames a set or a metric whose scores do not compare with others of that name."""

    def set_name(name: str) -> str:
        remarks = [run.nonstandard[name]] if name in run.nonstandard else []
        levels = {other.white_levels.get(name) for other in runs if name in other.scores}
        if name in run.white_levels and len(levels) > 1:
            remarks.append(f"white {run.white_levels[name]}")
        return _with_remarks(name, remarks)

    def metric_name(name: str) -> str:
        remarks = [run.protocols[name]] if name in run.protocols else []
        # An older file has no protocols, but got no figures from the paper if its own differed.
        if not remarks and name in PAPER_METRICS and {} in run.paper.values():
            remarks.append("other protocol")
        borders = {
            other.borders.get(name)
            for other in runs
            if other.scale == run.scale and any(name in each for each in other.scores.values())
        }
        if name in run.borders and len(borders) > 1:
            remarks.append(f"crop {run.borders[name]}")
        return _with_remarks(name, remarks)

    def renamed(scores: Scores) -> Scores:
        return {
            set_name(dataset): {metric_name(metric): value for metric, value in each.items()}
            for dataset, each in scores.items()
        }

    return replace(
        run,
        scores=renamed(run.scores),
        paper=renamed(run.paper),
        lower_is_better=frozenset(map(metric_name, run.lower_is_better)),
    )


def rows_of(runs: list[Run], with_papers: bool) -> list[Row]:
    rows = []
    shown = []
    for group in _groups([_with_own_columns(run, runs) for run in runs]):
        row = _joined(group)
        rows.append(row)
        paper = group[0].paper
        if with_papers and any(paper.values()) and paper not in shown:
            shown.append(paper)
            rows.append(
                Row(
                    name=row.name,
                    scale=row.scale,
                    source=PAPER,
                    parameters=row.parameters,
                    multiply_adds=row.multiply_adds,
                    scores=paper,
                    recipe=row.recipe,
                )
            )
    return rows


def _groups(runs: list[Run]) -> list[list[Run]]:
    """Groups the runs of each experiment. A repeated seed starts a group of its own."""

    def kind(run: Run) -> tuple[object, ...]:
        """An older test of the same experiment has no protocols, and so other columns."""
        return run.experiment, {name: each.keys() for name, each in run.scores.items()}

    groups: list[list[Run]] = []
    for run in runs:
        alike = (g for g in groups if run.experiment and kind(g[0]) == kind(run))
        group = next((g for g in alike if all(run.seed != other.seed for other in g)), None)
        if group:
            group.append(run)
        else:
            groups.append([run])
    return groups


def _joined(group: list[Run]) -> Row:
    first = group[0]
    count = len(group)
    means: Scores = {name: {} for name in first.scores}
    spreads: Scores = {name: {} for name in first.scores if count > 1}
    for name, scores in first.scores.items():
        for metric in scores:
            values = [run.scores[name][metric] for run in group]
            mean = sum(values) / count
            means[name][metric] = mean
            if count > 1:
                spreads[name][metric] = math.dist(values, [mean] * count) / math.sqrt(count - 1)
    plus = "+" if first.self_ensemble else ""
    label = _shared_name([run.name.removesuffix(plus) for run in group])
    source = ADAPTED if first.adapted else MEASURED
    if count > 1:
        source = f"mean of {count} seeds"
    if first.unfinished:
        source += ", unfinished: {iter} of {total_iter} iterations".format(**first.unfinished)
    return Row(
        name=label + plus,
        scale=first.scale,
        source=source,
        parameters=first.parameters,
        multiply_adds=first.multiply_adds,
        scores=means,
        spreads=spreads,
        lower_is_better=first.lower_is_better,
        ours=True,
        efficiency=first.efficiency,
        recipe=first.recipe,
    )


def _shared_name(names: list[str]) -> str:
    """Returns the words that all names share: mine_seed1_x2 and mine_seed2_x2 give mine_x2."""
    if len(set(names)) == 1:
        return names[0]
    first, *others = (re.findall(r"[-_. ]*[^-_. ]+", name) for name in names)
    common = [word for word in first if all(word in words for words in others)]
    name = "".join(word for word in common if word.lstrip("-_. ").lower() != "seed")
    return name.removeprefix("_") or ", ".join(names)
