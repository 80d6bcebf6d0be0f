"""What a finished test leaves behind: scores.json, and a table beside the paper's figures."""

import json
from contextlib import suppress
from copy import deepcopy
from typing import Any

from basicsr.utils import get_root_logger
from basicsr.utils.registry import METRIC_REGISTRY
from tabulate import tabulate
from torch import nn

from lmlt_arch.common.files import write_atomically
from lmlt_arch.config.components import argument_defaults, look_up
from lmlt_arch.config.schema import DEGRADED_SET, Metric
from lmlt_arch.config.settings import digest
from lmlt_arch.data.layout import BENCHMARK_IMAGES
from lmlt_arch.data.paired_dataset import PairedDataset
from lmlt_arch.engine.geometry import any_size
from lmlt_arch.images.depth import FULL_RANGE
from lmlt_arch.metrics.known import PAPER_METRICS, deviations, short_name
from lmlt_arch.models.base_model import BaseModel
from lmlt_arch.models.sr_model import SRModel
from lmlt_arch.recipes.papers import identify, paper_scores
from lmlt_arch.recipes.table import SCORES_FILE
from lmlt_arch.training.plan import Plan
from lmlt_arch.weights.checkpoints import ADAPTED
from lmlt_arch.weights.cost import count_parameters, multiply_adds, paper_input
from lmlt_arch.weights.fusing import fused
from lmlt_arch.weights.run_records import unfinished

FORMAT = 1


def write_scores(plan: Plan, model: BaseModel) -> None:
    for note in plan.notes:  # beside the table, where they are seen
        get_root_logger().warning(note)
    if plan.rank == 0 and isinstance(model, SRModel) and model.latest_scores:
        content = record(model, plan)
        write_atomically(plan.folder / SCORES_FILE, json.dumps(content, indent=2).encode())
        heading = f"{content['name']}, [{content['param_key']}] of {content['weights']}"
        if ADAPTED in content:
            heading += f", adapted {content[ADAPTED]}: not the authors' result"
        if "unfinished" in content:
            heading += ", at iteration {iter:,} of {total_iter:,}".format(**content["unfinished"])
        get_root_logger().info(f"{heading}\n{_table(content)}")


def record(model: SRModel, plan: Plan) -> dict[str, Any]:
    """Returns the content of scores.json."""
    options = plan.options
    network = model.get_bare_model(model.net_g)
    # The papers' figures compare only with metrics that are set up as theirs were.
    standard = {
        name: short_name(metric.type)
        for name, metric in options.val.metrics.items()
        if short_name(metric.type) in PAPER_METRICS and not _deviations(metric, plan)
    }
    recipe = identify(network)
    optional = _optional_entries(model, plan)
    printed = paper_scores(None if optional.keys() & {"self_ensemble", "unfinished"} else recipe)
    return {
        "format": FORMAT,
        "name": options.name,
        "scale": options.scale,
        "network_g": options.network_g.for_basicsr(),
        "recipe": recipe,
        **_costs(network, plan),
        "weights": plan.weights["g"][0].as_posix(),
        "param_key": model.scored_key,
        "scores": model.latest_scores,
        "paper": {
            dataset: {name: printed[dataset][kind] for name, kind in standard.items()}
            for dataset in model.latest_scores
            if dataset in printed and dataset not in optional.get("nonstandard", ())
        },
        **optional,
    }


def _deviations(metric: Metric, plan: Plan) -> list[str]:
    defaults = argument_defaults(look_up(METRIC_REGISTRY, metric.type, "type"))
    is_grey = bool(plan.geometry and plan.geometry.channels == 1)
    return deviations(metric.type, metric.extra, defaults, plan.options.scale, is_grey)


def _protocols(plan: Plan) -> dict[str, str]:
    """Returns for each metric what its name does not tell, if there is anything."""
    found = {}
    for name, metric in plan.options.val.metrics.items():
        remarks = _deviations(metric, plan)
        if short_name(metric.type) not in name.lower():
            remarks.insert(0, short_name(metric.type))
        if remarks:
            found[name] = ", ".join(remarks)
    return found


def _optional_entries(model: SRModel, plan: Plan) -> dict[str, Any]:
    options = plan.options
    training = plan.checkpoint.training if plan.checkpoint else {}
    nonstandard = {}
    white_levels = {}
    sets = {}
    for key, section in options.datasets.items():
        name = section.name
        dataset = plan.datasets[key]
        remarks = []
        if name in BENCHMARK_IMAGES and len(dataset) != BENCHMARK_IMAGES[name]:
            remarks.append(f"{len(dataset)} of {BENCHMARK_IMAGES[name]} images")
        if name in BENCHMARK_IMAGES and section.type == DEGRADED_SET:
            remarks.append("degraded")
        if isinstance(dataset, PairedDataset) and dataset.fault:
            remarks.append(dataset.fault)
        if remarks:
            nonstandard[name] = ", ".join(remarks)
        level = getattr(dataset, "white_level", None)
        if level and level < FULL_RANGE:
            white_levels[name] = level
        selection = filter(None, (section.extra.get("damage"), section.meta_info_file))
        sets[name] = [section.dataroot_gt, section.dataroot_lq, *selection]
    found = {
        "self_ensemble": options.val.self_ensemble,
        ADAPTED: training.get(ADAPTED),
        "unfinished": plan.checkpoint and unfinished(plan.checkpoint),
        "nonstandard": nonstandard,
        "white_levels": white_levels,
        "lower_is_better": [key for key, m in options.val.metrics.items() if m.better == "lower"],
    }
    found = {key: value for key, value in found.items() if value}
    if {"experiment", "iter", "seed"} <= training.keys():  # `report` joins seeds by this digest
        metrics = options.val.model_dump()["metrics"]
        test = (options.network_g.for_basicsr(), model.scored_key, sets, metrics, found)
        found["experiment"] = digest(training["experiment"], training["iter"], *test)
        found["seed"] = training["seed"]
    borders = {
        name: metric.extra["crop_border"]
        for name, metric in options.val.metrics.items()
        if short_name(metric.type) not in PAPER_METRICS and metric.extra.get("crop_border")
    }
    # The digest has the metrics already, and must stay that of earlier tests.
    about_metrics = {"protocols": _protocols(plan), "borders": borders}
    return found | {key: value for key, value in about_metrics.items() if value}


def _costs(network: nn.Module, plan: Plan) -> dict[str, int | None]:
    count = None
    with suppress(Exception):  # the scores matter more than a network that cannot be counted
        if plan.geometry:
            network = fused(any_size(deepcopy(network), plan.geometry))
        count = multiply_adds(network, *paper_input(plan.options.scale))
    return {"parameters": count_parameters(network), "multiply_adds": count}


def _table(content: dict[str, Any]) -> str:
    rows = []
    for dataset, scores in content["scores"].items():
        remark = content.get("nonstandard", {}).get(dataset)
        row = {"Set": f"{dataset} ({remark})" if remark else dataset}
        for name, score in scores.items():
            protocol = content.get("protocols", {}).get(name)
            heading = f"{name} ({protocol})" if protocol else name
            row[heading.upper()] = f"{score:.4f}"
            paper = content["paper"].get(dataset, {}).get(name)
            if paper:
                row[f"Paper {name.upper()}"] = f"{paper:.2f}" if paper > 1 else f"{paper:.4f}"
        rows.append(row)
    return tabulate(rows, headers="keys", disable_numparse=True, missingval="-")
