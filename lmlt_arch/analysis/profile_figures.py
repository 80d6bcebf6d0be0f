"""Draws memory along the forward pass, and ESAB's cost beside that of full self-attention."""

import itertools
import statistics
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from lmlt_arch.analysis.figures import new_figure
from lmlt_arch.analysis.profile import CHANNEL_MIXERS, SPATIAL_MIXERS, Profile
from lmlt_arch.archs.escanet_arch import ESAB
from lmlt_arch.engine.memory import LiveTensors
from lmlt_arch.engine.timing import alternate

_ATTENTION = "#0072b2"
_COLOURS = {"Other": "0.7", **dict.fromkeys(CHANNEL_MIXERS, "#e69f00")}
_COLOURS |= dict.fromkeys(SPATIAL_MIXERS, _ATTENTION)
_FURTHER_COLOURS = ("#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#f0e442")


def draw_memory(profiles: list[tuple[str, Profile]]) -> Any:
    figure = new_figure(7, 2.1 * len(profiles))
    panels = figure.subplots(len(profiles), squeeze=False, sharey=True)[:, 0]
    for axes, (label, profile) in zip(panels, profiles, strict=True):
        live, kinds = (np.array(column) for column in zip(*profile.timeline, strict=True))
        further = itertools.cycle(_FURTHER_COLOURS)
        for kind in sorted(set(kinds), key=lambda kind: (kind == "Other", kind)):
            colour = _COLOURS.get(kind) or next(further)
            axes.stairs(
                live / 1e6 * (kinds == kind), fill=True, color=colour, label=kind, linewidth=0
            )
        axes.set(xlim=(0, len(live)), ylabel="Live tensors (MB)")
        axes.set_title(f"{label}: peak {live.max() / 1e6:,.0f} MB", loc="left")
        axes.legend(
            frameon=False, ncols=4, loc="lower right", bbox_to_anchor=(1, 0.97), borderpad=0
        )
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Tensors made, along the forward pass")
    return figure


def _self_attention(x: Tensor) -> Tensor:
    pixels = x.flatten(2).transpose(1, 2)
    return (pixels @ pixels.transpose(1, 2) / x.shape[1] ** 0.5).softmax(-1) @ pixels


@torch.no_grad()
def attention_costs(device: torch.device, repeats: int) -> dict[str, list[tuple[int, float, int]]]:
    """Measures pixels, seconds and peak bytes at 64 channels, for ESAB and full attention."""
    cases = [("ESAB", ESAB(), side) for side in (32, 48, 64, 96, 128, 192, 256, 384, 512)]
    costs: dict[str, list[tuple[int, float, int]]] = {}
    full = [("Full self-attention", _self_attention, side) for side in (32, 48, 64, 96)]
    for name, layer, side in tqdm([*cases, *full], unit="size", leave=False, disable=None):
        x = torch.rand(1, side, side, 64, device=device).permute(0, 3, 1, 2)
        live: list[int] = []
        with LiveTensors(live.append):
            layer(x)
        times = alternate({name: partial(layer, x)}, repeats, device)[name]
        costs.setdefault(name, []).append((side * side, statistics.median(times), max(live)))
    return costs


def slope(pixels: Any, cost: Any) -> float:
    """Returns the power of the pixel count that the cost grows with."""
    return float(np.polyfit(np.log(pixels), np.log(cost), 1)[0])


def draw_attention_costs(costs: dict[str, list[tuple[int, float, int]]]) -> Any:
    from matplotlib.ticker import NullFormatter, StrMethodFormatter

    figure = new_figure(7, 2.9)
    measures = (("Time (ms)", 1, 1e3), ("Peak memory (MB)", 2, 1e-6))
    for axes, (title, column, unit) in zip(figure.subplots(1, 2), measures, strict=True):
        for (name, rows), colour in zip(costs.items(), (_ATTENTION, "#d55e00"), strict=True):
            pixels, cost = np.array(rows)[:, [0, column]].T
            label = f"{name}, slope {slope(pixels, cost):.2f}"
            axes.loglog(pixels, cost * unit, "o-", color=colour, markersize=4, label=label)
        axes.set(xlabel="Pixels", ylabel=title)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
            axis.set_minor_formatter(NullFormatter())
        axes.grid(color="0.9")
        axes.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), borderpad=0)
    return figure
