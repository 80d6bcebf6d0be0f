"""Time the tuned path against the plain network and other runtimes."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmlt_arch.analysis.bench import PEER_NAMES, PLAIN, SWINIR
from lmlt_arch.cli.arguments import add_device, add_forced, add_precision, positive, size
from lmlt_arch.common.files import write_atomically
from lmlt_arch.plugin.preflight.request import Request

if TYPE_CHECKING:
    import torch

    from lmlt_arch.analysis.bench.contest import Cell
    from lmlt_arch.analysis.models import Model

GRID = [f"{name}_x{s}" for s in (4, 2) for name in ("LMLT_Tiny", "LMLT_Large", "ESCANet_Base")]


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
        choices=(PLAIN, *PEER_NAMES, SWINIR),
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
    import torch

    from lmlt_arch.analysis.bench.tables import machine
    from lmlt_arch.engine.devices import pick_device

    device = pick_device(args.device)
    if args.threads:
        torch.set_num_threads(args.threads)
    report: dict[str, Any] = {"format": 1, "machine": machine(device), "precision": args.precision}
    print(report["machine"], flush=True)
    if args.loader:
        report |= _loader_rate(args)
    else:
        report["cells"] = _cells(args, device)
    if args.json:
        write_atomically(args.json, json.dumps(report, indent=2).encode())


def _loader_rate(args: Namespace) -> dict[str, Any]:
    from lmlt_arch.analysis.bench.loader_rate import decodes_per_second, patches_per_second
    from lmlt_arch.plugin.preflight.plan import planned

    with planned(
        Request(args.loader, True, args.force_yml, "none", runs=False), Path.cwd()
    ) as plan:
        rate, decodes = patches_per_second(plan), decodes_per_second(plan)
    workers = plan.opt["datasets"]["train"]["num_worker_per_gpu"]
    print(f"{rate:,.0f} patches a second; workers: {workers}")
    if decodes:
        print(
            f"That is {rate / decodes:,.1f} times the {decodes:,.0f} a second at which one core "
            "decodes a 480x480 PNG with its x2 input."
        )
    return {"patches_per_second": rate, "decodes_per_second": decodes}


def _cells(args: Namespace, device: "torch.device") -> list[dict[str, Any]]:
    import torch

    from lmlt_arch.analysis.bench import tables
    from lmlt_arch.analysis.bench.contest import TRAINING_SHAPE
    from lmlt_arch.analysis.models import from_weights, untrained
    from lmlt_arch.weights.cost import paper_input

    torch.manual_seed(0)
    models = [
        *map(untrained, args.model or ([] if args.weights else GRID)),
        *map(from_weights, args.weights),
    ]
    cells, records = [], []
    for model in models:
        for h, w in args.size or [TRAINING_SHAPE[2:] if args.train else paper_input(model.scale)]:
            print(f"\n{model.label} from {w}x{h}", flush=True)
            images = torch.rand(TRAINING_SHAPE[0] if args.train else 1, 3, h, w).to(device)
            cells.append(_measure(args, model, images))
            print(tables.of_cell(cells[-1]), flush=True)
            records.append({"model": model.label, "width": w, "height": h, **asdict(cells[-1])})
    if len(cells) > 1:
        print(f"\n{tables.summary(cells)}")
    return records


def _measure(args: Namespace, model: "Model", images: "torch.Tensor") -> "Cell":
    from lmlt_arch.analysis.bench import peers
    from lmlt_arch.analysis.bench.contest import bench_inference, bench_training
    from lmlt_arch.plugin.networks import swinir_light

    network = model.network.to(images.device)
    if args.train:
        return bench_training(network, images, args.rounds)
    against = [PLAIN, *peers.installed(), SWINIR] if args.against is None else args.against
    others = {SWINIR: swinir_light(model.scale).to(images.device)} if SWINIR in against else {}
    return bench_inference(
        network, images, args.precision, against, others, args.rounds, not args.no_memory
    )
