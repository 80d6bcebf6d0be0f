"""Times a recipe under each combination of precision, compilation and kernel."""

import itertools
import math
from collections.abc import Collection, Iterator
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from lmlt_arch.analysis.bench import step
from lmlt_arch.analysis.bench.memory import in_fresh_process
from lmlt_arch.common.errors import UserError, cause_of
from lmlt_arch.config.run_config import RunConfig
from lmlt_arch.engine.gradients import Gradients, gradient_error
from lmlt_arch.engine.half_precision import has_bfloat16, training_precision
from lmlt_arch.engine.training import kernels_for
from lmlt_arch.families import family_of_class
from lmlt_arch.models import has_plain_step
from lmlt_arch.training.dry_run import batch_after
from lmlt_arch.training.failures import explain_failure
from lmlt_arch.training.plan import Plan
from lmlt_arch.training.speed_ups import worth_compiling
from lmlt_arch.weights.building import build_network

BASIC = {"precision": "float32", "compile": False, "kernel": "torch"}
TOLERANCE = {"float32": 0.02, "float16": 0.1, "bfloat16": 0.1}  # float32 may be TF32 on a GPU


@dataclass
class Candidate:
    options: dict[str, Any] = field(default_factory=dict)  # none for the plain network
    timing: step.Timing | None = None
    gradient_error: float | None = None
    failure: str | None = None


def combinations(config: RunConfig, held: Collection[str]) -> list[dict[str, Any]]:
    """Lists the values of the three keys to try. Those in `held` keep the file's value."""
    device = config.device
    precisions = ["float32", "bfloat16"]
    if device.type == "cuda":  # a CPU only emulates float16, and an older GPU bfloat16
        native = has_bfloat16(device)
        precisions = ["float32", "bfloat16", "float16"] if native else ["float32", "float16"]
    network = build_network(config.options.network_g)

    def choices(key: str, free: list[Any]) -> list[Any]:
        return [getattr(config.options.train, key)] if key in held else free

    pairs = itertools.product(choices("compile", [False, True]), choices("precision", precisions))
    return [
        {"precision": precision, "compile": compiled, "kernel": kernel}
        for compiled, precision in pairs
        for kernel in choices("kernel", kernels_for(network, device, precision, compiled))
    ]


def time_candidates(plan: Plan, held: Collection[str], rounds: int) -> Iterator[Candidate]:
    """Times each combination on one device, with one device's share of the batch."""
    train = plan.options.train
    threads = torch.get_num_threads()
    if not has_plain_step(plan.options.model_type):
        raise UserError(f"{plan.options.model_type} has its own step, which this cannot time.")
    drawn = batch_after(plan, 0, torch.device("cpu"))
    patches = plan.batch_per_device
    batch = {key: value[:patches].numpy() for key, value in drawn.items() if torch.is_tensor(value)}
    plan = replace(plan, num_gpu=min(plan.num_gpu, 1))
    if train.compile == "auto":
        train.compile = worth_compiling(plan)
    if train.precision == "auto":
        train.precision = training_precision(plan.device)
    if train.kernel == "auto" and plan.num_gpu:  # it takes the faster, so both are shown
        held = set(held) - {"kernel"}

    def with_options(changes: dict[str, Any]) -> RunConfig:
        config = RunConfig(**{each.name: getattr(plan, each.name) for each in fields(RunConfig)})
        changed = {"train_or_none": train.model_copy(update=BASIC | changes)}
        return replace(config, options=plan.options.model_copy(update=changed))

    # In micro-batches, so that there is a reference on a GPU that float32 does not fit.
    parts = {"micro_batch_size": min(train.micro_batch_size or 8, 8)}
    network = build_network(plan.options.network_g)
    family = family_of_class(type(network))
    try:
        right = in_fresh_process(
            step.reference_gradients, with_options(parts if family else {}), batch, threads
        )
    except Exception as error:
        raise UserError(f"The float32 step failed. {_cause(error)}") from None

    has_plain = bool(family and family.plain and family.is_published(network))
    plain: list[dict[str, Any]] = [{}] if has_plain else []
    wrong: list[dict[str, Any]] = []
    for options in plain + combinations(plan, held):
        candidate = Candidate(options)
        arguments = with_options(options), batch, threads, rounds, not options
        try:
            candidate.timing, found = in_fresh_process(step.measure, *arguments)
        except Exception as error:  # one combination's failure should not cost the whole table
            candidate.failure = _cause(error)
        else:
            if found is not None:
                candidate.gradient_error = gradient_error(_tensors(found), _tensors(right))
                limit = TOLERANCE[options["precision"]]
                if candidate.gradient_error > limit:
                    candidate.failure = f"Its gradients are further than {limit} from float32's."
                    wrong.append(options)
                elif options | {"precision": "float32"} in wrong:  # rounding would hide that fault
                    candidate.failure = "Its gradients are wrong in float32."
        yield candidate


def _tensors(gradients: step.Gradients) -> Gradients:
    return {name: torch.from_numpy(array) for name, array in gradients.items()}


def winner(candidates: list[Candidate]) -> Candidate | None:
    sound = [candidate for candidate in candidates if candidate.options and not candidate.failure]
    return min(
        sound,
        key=lambda candidate: candidate.timing.seconds if candidate.timing else math.inf,
        default=None,
    )


def _cause(error: Exception) -> str:
    if isinstance(error, BrokenProcessPool):
        return "Its process was killed, or crashed. The system kills one when memory runs out."
    return explain_failure(error, is_train=True) or cause_of(error)
