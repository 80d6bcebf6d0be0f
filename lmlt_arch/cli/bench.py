"""Time the fast path against the plain network and other runtimes."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmlt_arch.analysis.bench import PEER_NAMES, PLAIN, SWINIR
from lmlt_arch.cli.arguments import (
    add_device,
    add_force,
    add_forced,
    add_imports,
    add_precision,
    positive,
    size,
)
from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import check_outputs, write_atomically
from lmlt_arch.training import Request

if TYPE_CHECKING:
    import torch

    from lmlt_arch.analysis.bench.contest import Cell
    from lmlt_arch.training.plan import Plan
    from lmlt_arch.weights.loading import Loaded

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
        "-opt",
        type=Path,
        metavar="FILE",
        help="its network. With --train: its recipe under each precision, compilation and kernel",
    )
    add(
        "--loader",
        type=Path,
        metavar="FILE",
        help="time this option file's training loader instead",
    )
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    add_force(parser)
    add_forced(parser)
    add_imports(parser)
    add_device(parser)
    add_precision(parser)


def run(args: Namespace) -> None:
    import torch

    from lmlt_arch.analysis.bench.tables import machine
    from lmlt_arch.engine.devices import pick_device

    recipe = args.opt if args.train else None
    if args.opt and (args.loader or (recipe and (args.model or args.weights or args.size))):
        raise UserError("-opt goes without --loader. With --train, the file gives all the sizes.")
    if args.opt and not (args.train or args.weights or args.size or args.against is not None):
        raise UserError(
            "Say what to time of -opt: its recipe with --train, or its network with --weights, "
            "--size or --against."
        )
    check_outputs([args.json], args.force)
    device = pick_device(args.device)
    if args.threads:
        torch.set_num_threads(args.threads)
    report: dict[str, Any] = {"format": 1, "machine": machine(device), "precision": args.precision}
    if file := args.loader or recipe:
        report |= _option_file(args, file, device)
    else:
        print(report["machine"], flush=True)
        report["cells"] = _cells(args, device)
    if args.json:
        write_atomically(args.json, json.dumps(report, indent=2).encode(), args.force)


def _option_file(args: Namespace, file: Path, device: "torch.device") -> dict[str, Any]:
    import torch

    from lmlt_arch.analysis.bench.tables import machine
    from lmlt_arch.training.plan import planned

    forced = list(args.force_yml)
    if args.device != "auto":
        if device.type != "cpu" and device != torch.device("cuda", 0):
            raise UserError(
                "An option file runs on the first GPU. Pick it with CUDA_VISIBLE_DEVICES."
            )
        forced.append(f"num_gpu={int(device.type == 'cuda')}")
    with planned(Request(file, True, forced, "none", runs=False)) as plan:
        name = machine(plan.device)
        print(name, *(f"Warning: {note}" for note in plan.notes), sep="\n", flush=True)
        return {"machine": name} | (_loader_rate(plan) if args.loader else _recipe(args, plan))


def _loader_rate(plan: "Plan") -> dict[str, Any]:
    from lmlt_arch.analysis.bench.loader_rate import decodes_per_second, patches_per_second

    rate, decodes = patches_per_second(plan), decodes_per_second(plan)
    workers = plan.options.datasets["train"].num_worker_per_gpu
    print(f"{rate:,.0f} patches a second; workers: {workers}")
    if decodes:
        print(
            f"That is {rate / decodes:,.1f} times the {decodes:,.0f} a second at which one core "
            "decodes a 480x480 PNG with its x2 input."
        )
    return {"patches_per_second": rate, "decodes_per_second": decodes}


def _recipe(args: Namespace, plan: "Plan") -> dict[str, Any]:
    from lmlt_arch.analysis.bench import advice, recipe
    from lmlt_arch.analysis.bench.loader_rate import patches_per_second
    from lmlt_arch.config.option_file import forced_keys
    from lmlt_arch.training.between_iterations import loading_advice

    forced = forced_keys(args.force_yml)
    held = [key for key in recipe.BASIC if f"train:{key}" in forced]
    steps, batch = plan.options.train.total_iter, plan.batch_per_device
    print(
        f"{plan.options.name}: a step of {batch} patches on one device\n{advice.HEAD}", flush=True
    )
    ways: list[recipe.Way] = []
    for way in recipe.try_ways(plan, held, args.rounds):
        print(advice.line(way, ways, steps), flush=True)
        ways.append(way)
    best = recipe.winner(ways)
    if not (best and best.timing):
        raise UserError("No combination ran with right gradients.")
    print(advice.conclusion(best.options, best.timing, steps))
    rate, needed = patches_per_second(plan, seconds=3), plan.batch / best.timing.seconds
    if rate < needed:
        print(
            f"But the loader gives {rate:,.0f} of the {needed:,.0f} patches a second that this "
            f"needs, which makes it {steps * plan.batch / rate / 3600:,.1f} hours. "
            + loading_advice(plan)
        )
    return {
        "ways": [asdict(way) for way in ways],
        "winner": best.options,
        "precision": best.options["precision"],
        "hours": advice.hours(best.timing, steps),
        "patches_per_second": rate,
    }


def _cells(args: Namespace, device: "torch.device") -> list[dict[str, Any]]:
    import torch

    from lmlt_arch.analysis.bench import tables
    from lmlt_arch.analysis.bench.contest import TRAINING_SHAPE
    from lmlt_arch.analysis.models import untrained
    from lmlt_arch.weights.cost import paper_input
    from lmlt_arch.weights.loading import load_network

    torch.manual_seed(0)
    models = [
        *map(untrained, args.model or ([] if args.weights or args.opt else GRID)),
        *(load_network(file, args.opt, args.force_yml) for file in args.weights),
    ]
    if args.opt and not args.weights:
        models.append(load_network(None, args.opt, args.force_yml, trained=False))
    cells, records = [], []
    for model in models:
        for h, w in args.size or [TRAINING_SHAPE[2:] if args.train else paper_input(model.scale)]:
            print(f"\n{model.label} from {w}x{h}", flush=True)
            batch = TRAINING_SHAPE[0] if args.train else 1
            images = torch.rand(batch, model.channels, h, w).to(device)
            cells.append(_measure(args, model, images))
            print(tables.cell_table(cells[-1]), flush=True)
            records.append({"model": model.label, "width": w, "height": h, **asdict(cells[-1])})
    if len(cells) > 1:
        print(f"\n{tables.summary(cells)}")
    return records


def _measure(args: Namespace, model: "Loaded", images: "torch.Tensor") -> "Cell":
    from lmlt_arch.analysis.bench import peers
    from lmlt_arch.analysis.bench.contest import bench_inference, bench_training

    network = model.network.to(images.device)
    if args.train:
        return bench_training(network, images, args.rounds)
    against = [PLAIN, *peers.installed(), SWINIR] if args.against is None else args.against
    others = (
        {SWINIR: peers.swinir_light(model.scale, model.channels).to(images.device)}
        if SWINIR in against
        else {}
    )
    return bench_inference(
        network, images, args.precision, against, others, args.rounds, not args.no_memory
    )
