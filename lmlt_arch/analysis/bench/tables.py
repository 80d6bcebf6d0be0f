"""The benchmarks' results as text."""

import platform
import re
import statistics
from pathlib import Path

import torch
from tabulate import tabulate

from lmlt_arch.analysis.bench import OURS
from lmlt_arch.analysis.bench.contest import Cell


def machine(device: torch.device) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else [*names, platform.machine()][0]
    )
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def cell_table(cell: Cell) -> str:
    def shown(value: float | None, unit: float, style: str) -> str:
        return "" if value is None else format(value * unit, style)

    rows = [
        [
            name,
            shown(row.seconds, 1e3, ",.1f"),
            shown(row.spread, 1, ".0%"),
            shown(row.ratio, 1, ".2f"),
            shown(row.peak_bytes, 1e-6, ",.0f"),
            shown(row.first_call_seconds, 1e3, ",.0f"),
            shown(row.difference, 1, ".1e"),
        ]
        for name, row in cell.rows.items()
    ]
    heads = ["", "ms", "Spread", "Over ours", "Peak MB", "First call ms", "Off plain by"]
    table = tabulate(rows, heads, disable_numparse=True, colalign=("left", *["right"] * 6))
    skipped = (f"Skipped {name}: {reason}" for name, reason in cell.skipped.items())
    return "\n".join([f"Ours is {cell.path}.", table, *skipped])


def summary(cells: list[Cell]) -> str:
    lines = ["Their time over ours, as a geometric mean and at its lowest:"]
    for name in (name for name in cells[0].rows if name != OURS):
        ratios = [cell.rows[name].ratio for cell in cells if name in cell.rows]
        lines.append(f"  {name}: {statistics.geometric_mean(ratios):.2f}, {min(ratios):.2f}")
    return "\n".join(lines)
