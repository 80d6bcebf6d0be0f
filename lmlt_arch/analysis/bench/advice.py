"""The ways of training a recipe as text: a line for each, and the options that win."""

from typing import Any

from lmlt_arch.analysis.bench.recipe import Way
from lmlt_arch.analysis.bench.step import Timing

_LINE = "{:<10}{:<9}{:<8}{:>10}{:>8}{:>10}{:>9}{:>9}{:>10}{:>16}"
HEAD = _LINE.format(
    *("precision", "compile", "kernel", "ms", "Spread", "Speed-up"),
    *("Peak GB", "Start s", "Hours", "Gradient error"),
)


def hours(timing: Timing, steps: int) -> float:
    return (timing.start_seconds + timing.seconds * steps) / 3600


def line(way: Way, before: list[Way], steps: int) -> str:
    """The speed-up is over the first way that ran."""
    names = [_spelled(value) for value in way.options.values()] or ["plain", "", ""]
    if way.timing is None:
        return _LINE.format(*names, *[""] * 7).rstrip() + f"  Failed: {way.failure}"
    timing, first = way.timing, next(each.timing for each in (*before, way) if each.timing)
    figures = [
        f"{timing.seconds * 1e3:,.1f}",
        f"{timing.spread:.0%}",
        f"{first.seconds / timing.seconds:.2f}",
        f"{timing.peak_bytes / 1e9:.1f}" if timing.peak_bytes else "",
        f"{timing.start_seconds:,.0f}",
        f"{hours(timing, steps):,.1f}",
        "" if way.gradient_error is None else f"{way.gradient_error:.1e}",
    ]
    return _LINE.format(*names, *figures).rstrip() + f"  Refused: {way.failure}" * bool(way.failure)


def conclusion(options: dict[str, Any], timing: Timing, steps: int) -> str:
    forced = " ".join(f"train:{key}={_spelled(value)}" for key, value in options.items())
    memory = f" and {timing.peak_bytes / 1e9:.1f} GB" if timing.peak_bytes else ""
    return (
        f"The fastest with right gradients:\n  --force_yml {forced}\n"
        f"{steps:,} steps then take {hours(timing, steps):,.1f} hours{memory}, "
        "without validation and saving."
    )


def _spelled(value: object) -> str:
    return str(value).lower()
