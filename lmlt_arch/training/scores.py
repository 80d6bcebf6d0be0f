"""What a finished test leaves behind: scores.json, and a table beside the paper's figures."""

import json
from copy import deepcopy
from typing import Any

import numpy as np
from basicsr.metrics import calculate_psnr, calculate_ssim
from basicsr.utils import get_root_logger
from tabulate import tabulate
from torch import nn

from lmlt_arch.common.files import write_atomically
from lmlt_arch.config.option_file import Options
from lmlt_arch.config.schema import DEGRADED_SET
from lmlt_arch.engine.geometry import any_size
from lmlt_arch.images.depth import FULL_RANGE
from lmlt_arch.images.raster import Pixels
from lmlt_arch.models.base_model import SafeModel
from lmlt_arch.models.sr_model import TunedSRModel
from lmlt_arch.recipes.papers import identify, paper_scores
from lmlt_arch.recipes.table import BENCHMARK_IMAGES, SCORES_FILE
from lmlt_arch.training.experiment import digest
from lmlt_arch.training.plan import Plan
from lmlt_arch.weights.checkpoints import ADAPTED
from lmlt_arch.weights.cost import count_parameters, multiply_adds, paper_input
from lmlt_arch.weights.run_records import unfinished

FORMAT = 1


def standard_scores(result: Pixels, gt: Pixels, scale: int) -> tuple[float, float]:
    """PSNR and SSIM of two images, grey or RGB, as the papers measure them."""
    levels = (image[..., ::-1] / (np.iinfo(image.dtype).max / 255) for image in (result, gt))
    arguments = (*levels, scale, "HWC", True)
    return float(calculate_psnr(*arguments)), float(calculate_ssim(*arguments))


def _cost(network: nn.Module, plan: Plan) -> int | None:
    try:
        sized = any_size(deepcopy(network), plan.geometry) if plan.geometry else network
        return multiply_adds(sized, *paper_input(plan.opt["scale"]))
    except Exception:  # the scores matter more than a network that cannot be counted
        return None


def _nonstandard(plan: Plan) -> dict[str, str]:
    """For each set that only has a benchmark's name, how it differs from that benchmark."""
    remarks = {}
    for key, section in plan.opt["datasets"].items():
        name, count = section["name"], len(plan.datasets[key])
        if name in BENCHMARK_IMAGES and count != BENCHMARK_IMAGES[name]:
            remarks[name] = f"{count} of {BENCHMARK_IMAGES[name]} images"
        elif name in BENCHMARK_IMAGES and section["type"] == DEGRADED_SET:
            remarks[name] = "degraded"
    return remarks


def _particulars(model: TunedSRModel, plan: Plan) -> Options:
    """Entries that are left out where they do not apply."""
    opt, training = model.opt, plan.checkpoint.training if plan.checkpoint else {}
    found = {
        "self_ensemble": opt["val"]["self_ensemble"],
        ADAPTED: training.get(ADAPTED),
        "unfinished": plan.checkpoint and unfinished(plan.checkpoint),
        "nonstandard": _nonstandard(plan),
        "white_levels": {
            opt["datasets"][key]["name"]: level
            for key, dataset in plan.datasets.items()
            if (level := getattr(dataset, "white_level", None)) and level < FULL_RANGE
        },
        "lower_is_better": [k for k, m in opt["val"]["metrics"].items() if m["better"] == "lower"],
    }
    found = {key: value for key, value in found.items() if value}
    if {"experiment", "iter", "seed"} <= training.keys():
        sets = {s["name"]: [s["dataroot_gt"], s["dataroot_lq"]] for s in opt["datasets"].values()}
        for section in opt["datasets"].values():
            sets[section["name"]] += [
                section[key] for key in ("damage", "meta_info_file") if section.get(key)
            ]
        test = (opt["network_g"], model.scored_key, sets, opt["val"]["metrics"], found)
        found["experiment"] = digest(training["experiment"], training["iter"], *test)
        found["seed"] = training["seed"]
    return found


def record(model: TunedSRModel, plan: Plan) -> dict[str, Any]:
    opt, network = model.opt, model.get_bare_model(model.net_g)
    metrics = opt["val"]["metrics"] or {}
    # The papers' figures compare only with metrics that are set up as theirs were.
    standard = {
        name: metric["type"].removeprefix("calculate_")
        for name, metric in metrics.items()
        if metric["type"] in ("calculate_psnr", "calculate_ssim")
        and metric.get("test_y_channel")
        and metric["crop_border"] == opt["scale"]
    }
    recipe = identify(network)
    particulars = _particulars(model, plan)
    printed = paper_scores(None if particulars.keys() & {"self_ensemble", "unfinished"} else recipe)
    content = {
        "format": FORMAT,
        "name": opt["name"],
        "scale": opt["scale"],
        "network_g": opt["network_g"],
        "recipe": recipe,
        "parameters": count_parameters(network),
        "multiply_adds": _cost(network, plan),
        "weights": opt["path"]["pretrain_network_g"],
        "param_key": model.scored_key,
        "scores": model.scores,
        "paper": {
            dataset: {name: printed[dataset][kind] for name, kind in standard.items()}
            for dataset in model.scores
            if dataset in printed and dataset not in particulars.get("nonstandard", ())
        },
        **particulars,
    }
    write_atomically(plan.home / SCORES_FILE, json.dumps(content, indent=2).encode())
    return content


def conclude(plan: Plan, model: SafeModel) -> None:
    for note in plan.notes:  # beside the table, where they are seen
        get_root_logger().warning(note)
    if plan.opt["rank"] == 0 and isinstance(model, TunedSRModel) and model.scores:
        content = record(model, plan)
        heading = f"{plan.opt['name']}, [{content['param_key']}] of {content['weights']}"
        if ADAPTED in content:
            heading += f", adapted {content[ADAPTED]}: not the authors' result"
        if "unfinished" in content:
            heading += ", at iteration {iter:,} of {total_iter:,}".format(**content["unfinished"])
        get_root_logger().info(f"{heading}\n{table(content)}")


def table(content: dict[str, Any]) -> str:
    rows = []
    for dataset, scores in content["scores"].items():
        remark = content.get("nonstandard", {}).get(dataset)
        row = {"Set": f"{dataset} ({remark})" if remark else dataset}
        for name, score in scores.items():
            row[name.upper()] = f"{score:.4f}"
            if paper := content["paper"].get(dataset, {}).get(name):
                row[f"Paper {name.upper()}"] = f"{paper:.2f}" if paper > 1 else f"{paper:.4f}"
        rows.append(row)
    return tabulate(rows, headers="keys", disable_numparse=True, missingval="-")
