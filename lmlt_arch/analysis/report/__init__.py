"""`basicsr report`, which turns finished tests into a table and a plot."""

import re
from dataclasses import dataclass, field

Scores = dict[str, dict[str, float]]  # by data set, then by metric

HEADS = ["Model", "Scale", "Source", "Params (K)", "Mult-adds (G)"]  # the scores follow
# The columns that `--latency` adds, by their key in `Row.efficiency`, with their units.
EFFICIENCY = {
    "activations": ("Activations (M)", 1e6),
    "latency": ("Latency (ms)", 1e-3),
    "memory": ("Memory (MB)", 1e6),
}
MEASURED = "measured"
ADAPTED = "adapted"
PAPER = "paper"


@dataclass(frozen=True)
class Row:
    name: str
    scale: int
    source: str
    parameters: float | None
    multiply_adds: float | None
    scores: Scores
    spreads: Scores = field(default_factory=dict)  # standard deviations, over seeds
    lower_is_better: frozenset[str] = frozenset()
    ours: bool = False  # measured here
    efficiency: dict[str, float] = field(default_factory=dict)
    recipe: str | None = None  # the published network that it is, if any

    def psnr(self, dataset: str, protocol: str) -> tuple[float, float] | None:
        """Returns the PSNR on that data set and its standard deviation."""
        for metric, value in self.scores.get(dataset, {}).items():
            if "psnr" in metric.lower() and protocol_of(metric) == protocol:
                return value, self.spreads.get(dataset, {}).get(metric, 0)
        return None

    def is_same_network(self, other: "Row") -> bool:
        same_name = self.name.casefold() == other.name.casefold()
        return same_name or (self.recipe is not None and self.recipe == other.recipe)


def protocol_of(metric: str) -> str:
    """Returns " (rgb)" for "psnr (RGB)", and nothing for a metric of the usual protocol."""
    remark = re.search(r" \([^()]*\)$", metric)
    return remark[0].lower() if remark else ""


def without_protocol(metric: str) -> str:
    return metric[: len(metric) - len(protocol_of(metric))]


def data_sets(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.scores))


def metrics(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(m for row in rows for scores in row.scores.values() for m in scores))


def one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip()
