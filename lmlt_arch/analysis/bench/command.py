"""Runs the benchmark that the flags of `basicsr bench` ask for, and prints its results."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lmlt_arch.analysis.bench import GRID, PLAIN, SWINIR, peers, recipe, tables
from lmlt_arch.analysis.bench.loader_rate import decodes_per_second, patches_per_second
from lmlt_arch.analysis.bench.networks import (
    TRAINING_SHAPE,
    Result,
    bench_inference,
    bench_training,
)
from lmlt_arch.analysis.models import untrained
from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import write_atomically
from lmlt_arch.config.option_file import forced_keys
from lmlt_arch.engine.devices import pick_device
from lmlt_arch.training import Request
from lmlt_arch.training.between_iterations import loading_advice
from lmlt_arch.training.plan import Plan, planned
from lmlt_arch.weights.cost import paper_input
from lmlt_arch.weights.fusing import fused
from lmlt_arch.weights.loading import Loaded, load_network


def run_benchmark(args: Namespace) -> None:
    device = pick_device(args.device)
    if args.threads:
        torch.set_num_threads(args.threads)
    report: dict[str, Any] = {
        "format": 1,
        "machine": tables.machine(device),
        "precision": args.precision,
    }
    file = args.loader or (args.train and args.opt)
    if file:
        report |= _option_file(args, file, device)
    else:
        print(report["machine"], flush=True)
        report["cells"] = _results(args, device)
    if args.json:
        write_atomically(args.json, json.dumps(report, indent=2).encode(), args.force)


def _option_file(args: Namespace, file: Path, device: torch.device) -> dict[str, Any]:
    forced = list(args.force_yml)
    if args.device != "auto":
        if device.type != "cpu" and device != torch.device("cuda", 0):
            raise UserError(
                "An option file runs on the first GPU. Pick it with CUDA_VISIBLE_DEVICES."
            )
        forced.append(f"num_gpu={int(device.type == 'cuda')}")
    with planned(Request(file, True, forced, "none", runs=False)) as plan:
        name = tables.machine(plan.device)
        print(name, *(f"Warning: {note}" for note in plan.notes), sep="\n", flush=True)
        return {"machine": name} | (_loader_rate(plan) if args.loader else _recipe(args, plan))


def _loader_rate(plan: Plan) -> dict[str, Any]:
    rate = patches_per_second(plan)
    decodes = decodes_per_second(plan)
    workers = plan.options.datasets["train"].num_worker_per_gpu
    print(f"{rate:,.0f} patches a second; workers: {workers}")
    if decodes:
        print(
            f"That is {rate / decodes:,.1f} times the {decodes:,.0f} a second at which one core "
            "decodes a 480x480 PNG with its x2 input."
        )
    return {"patches_per_second": rate, "decodes_per_second": decodes}


def _recipe(args: Namespace, plan: Plan) -> dict[str, Any]:
    forced = forced_keys(args.force_yml)
    held = [key for key in recipe.BASIC if f"train:{key}" in forced]
    iterations = plan.options.train.total_iter
    batch = plan.batch_per_device
    print(
        f"{plan.options.name}: a step of {batch} patches on one device\n{tables.HEAD}", flush=True
    )
    candidates: list[recipe.Candidate] = []
    for candidate in recipe.time_candidates(plan, held, args.rounds):
        print(tables.line(candidate, candidates, iterations), flush=True)
        candidates.append(candidate)
    best = recipe.winner(candidates)
    if not (best and best.timing):
        raise UserError("No combination ran with right gradients.")
    print(tables.conclusion(best.options, best.timing, iterations))
    rate = patches_per_second(plan, seconds=3)
    needed = plan.batch / best.timing.seconds
    if rate < needed:
        print(
            f"But the loader gives {rate:,.0f} of the {needed:,.0f} patches a second that this "
            f"needs, which makes it {iterations * plan.batch / rate / 3600:,.1f} hours. "
            + loading_advice(plan)
        )
    return {
        "ways": [asdict(candidate) for candidate in candidates],
        "winner": best.options,
        "precision": best.options["precision"],
        "hours": tables.hours(best.timing, iterations),
        "patches_per_second": rate,
    }


def _results(args: Namespace, device: torch.device) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    models = [
        *map(untrained, args.model or ([] if args.weights or args.opt else GRID)),
        *(load_network(file, args.opt, args.force_yml) for file in args.weights),
    ]
    if args.opt and not args.weights:
        models.append(load_network(None, args.opt, args.force_yml, trained=False))
    results = []
    records = []
    for model in models:
        for h, w in args.size or [TRAINING_SHAPE[2:] if args.train else paper_input(model.scale)]:
            print(f"\n{model.label} from {w}x{h}", flush=True)
            batch = TRAINING_SHAPE[0] if args.train else 1
            images = torch.rand(batch, model.channels, h, w).to(device)
            results.append(_measure(args, model, images))
            print(tables.result_table(results[-1]), flush=True)
            records.append({"model": model.label, "width": w, "height": h, **asdict(results[-1])})
    if len(results) > 1:
        print(f"\n{tables.summary(results)}")
    return records


def _measure(args: Namespace, model: Loaded, images: torch.Tensor) -> Result:
    network = model.network.to(images.device)
    if args.train:
        return bench_training(network, images, args.rounds)
    network = fused(network)
    against = [PLAIN, *peers.installed(), SWINIR] if args.against is None else args.against
    others = (
        {SWINIR: peers.swinir_light(model.scale, model.channels).to(images.device)}
        if SWINIR in against
        else {}
    )
    return bench_inference(
        network,
        images,
        precision=args.precision,
        against=against,
        others=others,
        rounds=args.rounds,
        with_memory=not args.no_memory,
    )
