"""Plots PSNR against multiply-adds, beside the published sizes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from lmlt_arch.analysis.figures import ACCENT, new_figure
from lmlt_arch.analysis.models import untrained
from lmlt_arch.analysis.report import PAPER, Row, data_sets, one_line, protocol_of
from lmlt_arch.common.errors import UserError, suggestion
from lmlt_arch.recipes.papers import paper_scores
from lmlt_arch.recipes.table import PUBLISHED
from lmlt_arch.weights.cost import count_parameters, multiply_adds, paper_input

GAP = 6  # points from a mark to its label
STEP = 5  # points that each further try moves the label outward


class _Point(NamedTuple):
    x: float
    y: float
    spread: float
    name: str
    colour: str


def plot(rows: list[Row], dataset: str | None, with_published: bool) -> Any:
    sets = data_sets(rows)
    dataset = dataset or sets[0]
    # One axis holds one protocol. The papers' has no remark, and so comes first.
    measured = [name for row in rows if row.ours for name in row.scores.get(dataset, ())]
    protocol = min((protocol_of(name) for name in measured if "psnr" in name.lower()), default="")
    scales = sorted({row.scale for row in rows if row.ours and _point(row, dataset, protocol)})
    if not scales:
        raise UserError(f"No run has a PSNR on {dataset}. {suggestion(dataset, sets)}")
    if with_published:
        rows = [*_published(scales), *rows]
    return _draw(rows, scales, dataset, protocol)


def _published(scales: list[int]) -> Iterator[Row]:
    for name, recipe in PUBLISHED.items():
        if recipe.scale in scales:
            network = untrained(name).network
            cost = count_parameters(network), multiply_adds(network, *paper_input(recipe.scale))
            label = name.rpartition("_")[0].replace("_", "-")
            yield Row(label, recipe.scale, PAPER, *cost, paper_scores(name))


def _point(row: Row, dataset: str, protocol: str) -> _Point | None:
    psnr = row.psnr(dataset, protocol)
    if not (row.multiply_adds and psnr and math.isfinite(psnr[0])):
        return None
    colour = ACCENT if row.ours else "0.4"
    return _Point(row.multiply_adds / 1e9, *psnr, one_line(row.name), colour)


def _draw(rows: list[Row], scales: list[int], dataset: str, protocol: str) -> Any:
    """Draws a panel for each scale. The panels grow with the number of labels."""
    panels = []
    for scale in scales:
        found = [_point(row, dataset, protocol) for row in rows if row.scale == scale]
        panels.append([point for point in found if point])
    growth = max(math.sqrt(max(map(len, panels)) / 10), 1)
    figure = new_figure(4.2 * growth * len(scales), 3.4 * growth)
    grid = figure.subplots(1, len(scales), squeeze=False)[0]
    for axes, scale, points in zip(grid, scales, panels, strict=True):
        for label, colour, fill, area in (
            ("Papers", "0.4", "none", 45),
            ("Measured", ACCENT, ACCENT, 16),
        ):
            series = [point[:3] for point in points if point.colour == colour]
            if series:
                xs, ys, spreads = zip(*series, strict=True)
                axes.scatter(xs, ys, area, facecolor=fill, edgecolor=colour, label=label)
                if any(spreads):
                    axes.errorbar(xs, ys, spreads, fmt="none", color=colour, linewidth=0.8)
        axes.margins(0.14)
        axes.set_xlim(0, max(point.x for point in points) * 1.35)
        axes.set_title(f"{one_line(dataset)} \N{MULTIPLICATION SIGN}{scale}", loc="left")
        axes.set_ylabel(f"PSNR{protocol.upper()} (dB)")
        axes.set_xlabel("Multiply-adds for a 1280\N{MULTIPLICATION SIGN}720 output (G)")
        axes.set_axisbelow(True)
        axes.grid(color="0.92")
        above = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0.1}
        axes.legend(fontsize=8, ncols=2, frameon=False, columnspacing=1, handletextpad=0, **above)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # so that the room which was measured stays
    taken: list[Any] = []
    for axes, points in zip(grid, panels, strict=True):
        _label(axes, points, taken)
    return figure


def _label(axes: Any, points: list[_Point], taken: list[Any]) -> None:
    """Puts each label at the nearest place that covers no mark and no other label."""
    from matplotlib.transforms import Bbox

    unit = axes.figure.dpi / 72
    frame = axes.get_window_extent()
    centres = axes.transData.transform([point[:2] for point in points])
    taken += [Bbox([centre, centre]).padded(3.5 * unit) for centre in centres]
    for point, (x, y) in zip(points, centres, strict=True):
        text = axes.annotate(
            point.name,
            point[:2],
            (0, 0),
            textcoords="offset points",
            fontsize=7,
            color=point.colour,
        )
        size = text.get_window_extent()
        for ring, across, up in _places(size.width / unit, size.height / unit):
            box = size.translated(x + across * unit - size.x0, y + up * unit - size.y0).padded(unit)
            inside = frame.contains(*box.min) and frame.contains(*box.max)
            # When the axes are full, a label may go outside them.
            full = ring * STEP * unit > max(frame.size) + 40 * unit
            if (inside or full) and not box.count_overlaps(taken):
                break
        text.set_position((across + (x - size.x0) / unit, up + (y - size.y0) / unit))
        taken.append(box)
        if ring:
            end = min(max(x, box.x0), box.x1), min(max(y, box.y0), box.y1)
            leader = {"arrowstyle": "-", "color": point.colour, "linewidth": 0.4, "shrinkA": 0}
            nearest_edge = axes.transData.inverted().transform(end)
            axes.annotate("", point[:2], nearest_edge, arrowprops=leader | {"shrinkB": 3})


def _places(width: float, height: float) -> Iterator[tuple[int, float, float]]:
    """Yields places for a label's lower left corner, in ever wider rings around its mark."""
    for ring in itertools.count():
        reach = GAP + STEP * ring
        count = 8 + 4 * ring
        for turn in sorted(range(count), key=lambda turn: min(turn, count - turn)):
            across, up = (f(2 * math.pi * turn / count) for f in (math.cos, math.sin))
            share = (1 - math.copysign(min(abs(across) * 3, 1), across)) / 2
            yield ring, reach * across - width * share, reach * up - height * (1 - up) / 2
