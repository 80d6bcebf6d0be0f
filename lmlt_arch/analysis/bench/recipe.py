"""A recipe under each combination of precision, compilation and kernel, on the user's device."""

import itertools
import math
from collections.abc import Collection, Iterator
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import Any

import torch

from lmlt_arch.analysis.bench import step
from lmlt_arch.analysis.bench.memory import in_fresh_process
from lmlt_arch.common.errors import UserError, cause_of
from lmlt_arch.config.components import build_network
from lmlt_arch.config.option_file import Options
from lmlt_arch.engine.gradients import Gradients, gradient_error
from lmlt_arch.engine.training import kernels_for
from lmlt_arch.families import family_of_class
from lmlt_arch.models.assembly import takes_our_step
from lmlt_arch.training.dry_run import next_batch
from lmlt_arch.training.failures import explained
from lmlt_arch.training.plan import Plan
from lmlt_arch.training.speed_ups import worth_compiling

BASIC = {"precision": "float32", "compile": False, "kernel": "torch"}
TOLERANCE = {"float32": 0.02, "float16": 0.1, "bfloat16": 0.1}  # float32 may be TF32 on a GPU


@dataclass
class Way:
    options: dict[str, Any] = field(default_factory=dict)  # none for the plain network
    timing: step.Timing | None = None
    gradient_error: float | None = None
    failure: str | None = None


def combinations(opt: Options, held: Collection[str]) -> list[dict[str, Any]]:
    """The keys in `held` keep the values that `opt` gives them."""
    device = torch.device("cuda" if opt["num_gpu"] else "cpu")
    precisions = ["float32", "bfloat16"]
    if device.type == "cuda":  # a CPU only emulates float16, and an older card bfloat16
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        precisions = ["float32", *["bfloat16"] * native, "float16"]
    network = build_network(opt["network_g"])

    def choices(key: str, free: list[Any]) -> list[Any]:
        return [opt["train"][key]] if key in held else free

    pairs = itertools.product(choices("compile", [False, True]), choices("precision", precisions))
    return [
        {"precision": precision, "compile": compiled, "kernel": kernel}
        for compiled, precision in pairs
        for kernel in choices("kernel", kernels_for(network, device, precision, compiled))
    ]


def try_ways(plan: Plan, held: Collection[str], rounds: int) -> Iterator[Way]:
    """On one device, with one device's share of the batch."""
    if not takes_our_step(plan.opt["model_type"]):
        raise UserError(f"{plan.opt['model_type']} has its own step, which this cannot time.")
    opt: Options = plan.opt | {"num_gpu": min(plan.opt["num_gpu"], 1)}
    if plan.compile_is_auto:
        opt["train"] = opt["train"] | {"compile": worth_compiling(opt)}
    patches, threads = opt["datasets"]["train"]["batch_size_per_gpu"], torch.get_num_threads()
    drawn = next_batch(plan, torch.device("cpu"))
    batch = {key: value[:patches].numpy() for key, value in drawn.items() if torch.is_tensor(value)}

    def with_options(options: dict[str, Any]) -> Options:
        return opt | {"train": opt["train"] | BASIC | options}

    # In parts, so that there is an answer on a card that float32 does not fit.
    parts = {"micro_batch_size": min(opt["train"]["micro_batch_size"] or 8, 8)}
    network = build_network(opt["network_g"])
    family = family_of_class(type(network))
    try:
        right = in_fresh_process(step.answer, with_options(parts if family else {}), batch, threads)
    except Exception as error:
        raise UserError(f"The float32 step failed. {_cause(error)}") from None

    has_plain = bool(family and family.plain and family.is_published(network))
    plain: list[dict[str, Any]] = [{}] if has_plain else []
    wrong: list[dict[str, Any]] = []
    for options in plain + combinations(opt, held):
        way, arguments = Way(options), (with_options(options), batch, threads, rounds, not options)
        try:
            way.timing, found = in_fresh_process(step.measure, *arguments)
        except Exception as error:  # one way's failure should not cost the whole table
            way.failure = _cause(error)
        else:
            if found is not None:
                way.gradient_error = gradient_error(_tensors(found), _tensors(right))
                if way.gradient_error > (limit := TOLERANCE[options["precision"]]):
                    way.failure = f"Its gradients are further than {limit} from float32's."
                    wrong.append(options)
                elif options | {"precision": "float32"} in wrong:  # rounding would hide that fault
                    way.failure = "Its gradients are wrong in float32."
        yield way


def _tensors(gradients: step.Gradients) -> Gradients:
    return {name: torch.from_numpy(array) for name, array in gradients.items()}


def winner(ways: list[Way]) -> Way | None:
    sound = [way for way in ways if way.options and not way.failure]
    return min(sound, key=lambda way: way.timing.seconds if way.timing else math.inf, default=None)


def _cause(error: Exception) -> str:
    if isinstance(error, BrokenProcessPool):
        return "Its process was killed, or crashed. The system kills one when memory runs out."
    return explained(error, training=True) or cause_of(error)
