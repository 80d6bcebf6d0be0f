"""Measures where a network spends its parameters, arithmetic, time and memory."""

import re
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import torch
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

from lmlt_arch.analysis.models import is_own_module
from lmlt_arch.engine.memory import LiveTensors
from lmlt_arch.engine.timing import clock
from lmlt_arch.families import FAMILIES, family_of, family_of_class
from lmlt_arch.weights.cost import count_parameters, counting

# The halves of a block that the papers set against each other. The last of each list is SwinIR's.
SPATIAL_MIXERS = [
    *(f.spatial_mixer.__name__ for f in FAMILIES if f.spatial_mixer),
    "WindowAttention",
]
CHANNEL_MIXERS = [*(f.channel_mixer.__name__ for f in FAMILIES if f.channel_mixer), "Mlp"]
_MIXERS = {*SPATIAL_MIXERS, *CHANNEL_MIXERS}


@dataclass
class Part:
    """Modules of one class in one place of every block, with all that they contain."""

    path: str
    kind: str
    depth: int
    modules: list[nn.Module] = field(default_factory=list)
    multiply_adds: int = 0
    seconds: float = 0
    peak_bytes: int = 0

    @property
    def parameters(self) -> int:
        return count_parameters(nn.ModuleList(self.modules))


@dataclass
class Profile:
    parts: list[Part]  # the whole network comes first
    timeline: list[tuple[int, str]]  # after each operator: live bytes, and the mixer it ran in


def _find_parts(network: nn.Module) -> list[Part]:
    """Lists the network, its children, its blocks' children, and modules that are not torch's."""
    family = family_of(network)
    in_blocks = set()
    with suppress(AttributeError, TypeError):  # a subclass may keep its blocks elsewhere
        blocks = family.blocks(network) if family and not family_of_class(type(network)) else ()
        in_blocks = {child for block in blocks for child in block.children()}
    parts: dict[tuple[str, str], Part] = {}

    def visit(module: nn.Module, path: str, depth: int) -> None:
        container = isinstance(module, nn.ModuleList | nn.ModuleDict)  # these are never called
        own = not type(module).__module__.startswith("torch.")
        if (own or "." not in path or module in in_blocks) and not container:
            key = (re.sub(r"\.\d+", ".*", path), type(module).__name__)
            parts.setdefault(key, Part(*key, depth)).modules.append(module)
            depth += 1
        for name, child in module.named_children():
            visit(child, f"{path}.{name}".removeprefix("."), depth)

    visit(network, "", 0)
    return list(parts.values())


@contextmanager
def _metered(
    parts: list[Part], meter: Callable[[], float], active: list[Part]
) -> Iterator[list[float]]:
    """Sums how far `meter` moves inside each part. `active` holds the parts that are running."""
    totals = [0.0] * len(parts)

    def move(index: int, entering: bool) -> None:
        totals[index] += -meter() if entering else meter()
        if entering:
            active.append(parts[index])
        else:
            active.pop()

    with ExitStack() as hooks:
        for i, part in enumerate(parts):
            for module in part.modules:
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, i=i: move(i, True)))
                hooks.enter_context(module.register_forward_hook(lambda *_, i=i: move(i, False)))
        yield totals


@torch.no_grad()
def profile(network: nn.Module, batch: Tensor, repeats: int) -> Profile:
    result = Profile(_find_parts(network), [])
    active: list[Part] = []

    def note(live: int) -> None:
        theirs = [part.kind for part in active[:0:-1] if is_own_module(part.modules[0])]
        mixers = [part.kind for part in active if part.kind in _MIXERS]
        result.timeline.append((live, [*mixers, *theirs, "Other"][0]))
        for part in active:
            part.peak_bytes = max(part.peak_bytes, live)

    with (
        counting() as counter,
        LiveTensors(note),
        _metered(result.parts, counter.get_total_flops, active) as flops,
    ):
        network(batch)  # also the warm-up
    runs = []
    for _ in tqdm(range(repeats), unit="pass", leave=False, disable=None):
        with _metered(result.parts, lambda: clock(batch.device), active) as seconds:
            network(batch)
        runs.append(seconds)
    for part, operations, *times in zip(result.parts, flops, *runs, strict=True):
        part.multiply_adds = round(operations / 2)
        part.seconds = statistics.median(times)
    result.parts = [part for part in result.parts if part.seconds]  # some are never run
    return result


def table(result: Profile) -> str:
    rows = [
        [
            "| " * part.depth + f"{part.path or 'Total'} ({part.kind})",
            f"{part.parameters:,}",
            f"{part.multiply_adds / 1e9:.2f}",
            f"{part.seconds * 1e3:,.1f}",
            f"{part.peak_bytes / 1e6:,.1f}",
        ]
        for part in result.parts
    ]
    heads = ["Module", "Parameters", "G multiply-adds", "ms", "Peak MB"]
    return tabulate(rows, heads, disable_numparse=True, colalign=("left", *["right"] * 4))
