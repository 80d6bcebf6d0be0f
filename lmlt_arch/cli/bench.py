"""Time the tuned path against the plain network and other runtimes."""

import json
import platform
import re
import statistics
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch.nn import functional as F

from lmlt_arch.analysis.bench import peers
from lmlt_arch.analysis.bench.contest import (
    OURS,
    PLAIN,
    TRAINING_SHAPE,
    Cell,
    bench_inference,
    bench_training,
)
from lmlt_arch.analysis.bench.loader_rate import patches_per_second
from lmlt_arch.analysis.figures import Model
from lmlt_arch.cli.arguments import add_device, add_forced, add_precision, positive, size
from lmlt_arch.cli.models import from_weights
from lmlt_arch.common.errors import UserError, nearest
from lmlt_arch.common.files import write_atomically
from lmlt_arch.engine.devices import pick_device
from lmlt_arch.plugin.loss import FFTLoss
from lmlt_arch.plugin.networks import swinir_light
from lmlt_arch.plugin.options.components import build_network
from lmlt_arch.plugin.preflight.plan import Request, planned
from lmlt_arch.recipes.table import PUBLISHED
from lmlt_arch.weights.cost import paper_input

GRID = [f"{name}_x{s}" for s in (4, 2) for name in ("LMLT_Tiny", "LMLT_Large", "ESCANet_Base")]
SWINIR = "swinir-light"


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        nargs="+",
        default=[],
        metavar="NAME",
        help="sizes like LMLT_Base_x3, with random weights",
    )
    add("--weights", nargs="+", default=[], metavar="FILE", help="checkpoints or published names")
    add(
        "--size",
        nargs="+",
        type=size,
        metavar="WxH",
        help="of the input (default: for a 1280x720 output)",
    )
    add(
        "--against",
        nargs="*",
        choices=(PLAIN, *peers.PEERS, SWINIR),
        help="default: all that are installed",
    )
    add("--rounds", type=positive, default=5, help="timed calls of each (default: 5)")
    add("--threads", type=positive, help="default: PyTorch's")
    add("--no-memory", action="store_true", help="skip the fresh processes that measure memory")
    add("--train", action="store_true", help="time a training step instead")
    add(
        "--loader",
        type=Path,
        metavar="FILE",
        help="time this option file's training loader instead",
    )
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    add_forced(parser)
    add_device(parser)
    add_precision(parser)


def run(args: Namespace) -> None:
    device = pick_device(args.device)
    if args.threads:
        torch.set_num_threads(args.threads)
    report: dict[str, Any] = {"format": 1, "machine": _machine(device), "precision": args.precision}
    print(report["machine"], flush=True)
    if args.loader:
        with planned(Request(args.loader, True, args.force_yml), Path.cwd()) as plan:
            report["patches_per_second"] = rate = patches_per_second(plan)
        print(
            f"{rate:,.0f} patches a second; workers: "
            f"{plan.opt['datasets']['train']['num_worker_per_gpu']}"
        )
    else:
        report["cells"] = _cells(args, device)
    if args.json:
        write_atomically(args.json, json.dumps(report, indent=2).encode())


def _machine(device: torch.device) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else [*names, platform.machine()][0]
    )
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _untrained(name: str) -> Model:
    if name not in PUBLISHED:
        raise UserError(f"There is no size {name}. {nearest(name, PUBLISHED)}")
    network = build_network(PUBLISHED[name].network_g).eval().requires_grad_(False)
    return Model(name, network, PUBLISHED[name].scale)


def _cells(args: Namespace, device: torch.device) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    models = [
        *map(_untrained, args.model or ([] if args.weights else GRID)),
        *map(from_weights, args.weights),
    ]
    cells = []
    for model in models:
        for h, w in args.size or [TRAINING_SHAPE[2:] if args.train else paper_input(model.scale)]:
            print(f"\n{model.label} from {w}x{h}", flush=True)
            cell = _measure(
                args, model, torch.rand(TRAINING_SHAPE[0] if args.train else 1, 3, h, w).to(device)
            )
            print(f"Ours is {cell.path}.\n{_table(cell)}", flush=True)
            for name, reason in cell.skipped.items():
                print(f"Skipped {name}: {reason}")
            cells.append({"model": model.label, "width": w, "height": h, **asdict(cell)})
    if len(cells) > 1:
        print("\nTheir time over ours, as a geometric mean and at its lowest:")
        for name in (name for name in cells[0]["rows"] if name != OURS):
            ratios = [cell["rows"][name]["ratio"] for cell in cells if name in cell["rows"]]
            print(f"  {name}: {statistics.geometric_mean(ratios):.2f}, {min(ratios):.2f}")
    return cells


def _measure(args: Namespace, model: Model, images: torch.Tensor) -> Cell:
    network = model.network.to(images.device)
    if args.train:
        fft = FFTLoss(0.05)
        return bench_training(
            network, images, lambda a, b: F.l1_loss(a, b) + fft(a, b), args.rounds
        )
    against = [PLAIN, *peers.installed(), SWINIR] if args.against is None else args.against
    others = {SWINIR: swinir_light(model.scale).to(images.device)} if SWINIR in against else {}
    return bench_inference(
        network, images, args.precision, against, others, args.rounds, not args.no_memory
    )


def _table(cell: Cell) -> str:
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
    return tabulate(rows, heads, disable_numparse=True, colalign=("left", *["right"] * 6))
