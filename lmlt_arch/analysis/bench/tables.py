"""Formats the results of the benchmarks."""

import platform
import re
import statistics
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from lmlt_arch.analysis.bench import OURS
from lmlt_arch.analysis.bench.networks import Result
from lmlt_arch.analysis.bench.recipe import Candidate
from lmlt_arch.analysis.bench.step import Timing

_LINE = "{:<10}{:<9}{:<8}{:>10}{:>8}{:>10}{:>9}{:>9}{:>10}{:>16}"
HEAD = _LINE.format(
    "precision",
    "compile",
    "kernel",
    "ms",
    "Spread",
    "Speed-up",
    "Peak GB",
    "Start s",
    "Hours",
    "Gradient error",
)


def machine(device: torch.device) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else [*names, platform.machine()][0]
    )
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def result_table(result: Result) -> str:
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
        for name, row in result.rows.items()
    ]
    heads = ["", "ms", "Spread", "Over ours", "Peak MB", "First call ms", "Off plain by"]
    table = tabulate(rows, heads, disable_numparse=True, colalign=("left", *["right"] * 6))
    skipped = (f"Skipped {name}: {reason}" for name, reason in result.skipped.items())
    forms = (f"{name} ran {row.form}." for name, row in result.rows.items() if row.form)
    return "\n".join([f"Ours is {result.path}.", table, *forms, *skipped])


def summary(results: list[Result]) -> str:
    lines = ["Their time over ours, as a geometric mean and at its lowest:"]
    for name in (name for name in results[0].rows if name != OURS):
        ratios = [result.rows[name].ratio for result in results if name in result.rows]
        lines.append(f"  {name}: {statistics.geometric_mean(ratios):.2f}, {min(ratios):.2f}")
    return "\n".join(lines)


def hours(timing: Timing, iterations: int) -> float:
    return (timing.start_seconds + timing.seconds * iterations) / 3600


def line(candidate: Candidate, before: list[Candidate], iterations: int) -> str:
    """Returns a row of the table. Its speed-up is over the first combination that ran."""
    names = [_spelled(value) for value in candidate.options.values()] or ["plain", "", ""]
    if candidate.timing is None:
        return _LINE.format(*names, *[""] * 7).rstrip() + f"  Failed: {candidate.failure}"
    timing = candidate.timing
    first = next(each.timing for each in (*before, candidate) if each.timing)
    figures = [
        f"{timing.seconds * 1e3:,.1f}",
        f"{timing.spread:.0%}",
        f"{first.seconds / timing.seconds:.2f}",
        f"{timing.peak_bytes / 1e9:.1f}" if timing.peak_bytes else "",
        f"{timing.start_seconds:,.0f}",
        f"{hours(timing, iterations):,.1f}",
        "" if candidate.gradient_error is None else f"{candidate.gradient_error:.1e}",
    ]
    row = _LINE.format(*names, *figures).rstrip()
    return f"{row}  Refused: {candidate.failure}" if candidate.failure else row


def conclusion(options: dict[str, Any], timing: Timing, iterations: int) -> str:
    forced = " ".join(f"train:{key}={_spelled(value)}" for key, value in options.items())
    memory = f" and {timing.peak_bytes / 1e9:.1f} GB" if timing.peak_bytes else ""
    return (
        f"The fastest with right gradients:\n  --force_yml {forced}\n"
        f"{iterations:,} iterations then take {hours(timing, iterations):,.1f} hours{memory}, "
        "without validation and saving."
    )


def _spelled(value: object) -> str:
    return str(value).lower()
