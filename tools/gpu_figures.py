"""The checks and timings that gpu_test.py runs as processes of their own.

Without a GPU they run on the CPU, at small sizes.
"""

import argparse
import copy
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import skimage.data
import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import lmlt_arch
from lmlt_arch.analysis.bench import GRID, OURS, PLAIN
from lmlt_arch.analysis.bench.memory import SETTLING_CALLS, Peak
from lmlt_arch.analysis.bench.networks import Result, bench_inference
from lmlt_arch.analysis.bench.plain import Plain
from lmlt_arch.analysis.bench.step import Timing, authors_step, time_step
from lmlt_arch.analysis.models import untrained
from lmlt_arch.engine.devices import synchronize
from lmlt_arch.engine.fast_path import FastPath, accelerate
from lmlt_arch.engine.gpu.inference import TritonKernels
from lmlt_arch.engine.gpu.support import unsupported_reason
from lmlt_arch.engine.probe import probe_images
from lmlt_arch.models import build_model
from lmlt_arch.models.sr_model import SRModel
from lmlt_arch.recipes.table import PUBLISHED
from lmlt_arch.training import Request
from lmlt_arch.training.dry_run import batch_after, dry_run
from lmlt_arch.training.logs import silenced
from lmlt_arch.training.plan import planned
from lmlt_arch.weights.cost import paper_input

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
RECIPE = Path("options/train_LMLT_Large_x2.yml")
LIMITS = {"float16": 1e-2, "float32": 1e-4}  # of the worst pixel's error, over the largest value
STRIP_PIXELS = 1 << 14
ROUNDS = 5
PROFILED_CALLS = 3
SMALLEST_SHARE = 0.005  # of a call's time, for a kernel to get a row of its own


def check(names: list[str]) -> bool:
    """Compares the fast path with the plain network in float64. That also compiles its kernels."""
    passed = True
    for name in names:
        network = _with_random_norms(untrained(name).network).to(DEVICE)
        for precision, limit in LIMITS.items():
            start = time.monotonic()
            model = accelerate(copy.deepcopy(network), precision)
            errors = dict(_errors(model, network, precision))
            seconds = time.monotonic() - start
            faults = _kernel_faults(model)
            is_right = all(error <= limit for error in errors.values()) and not faults
            passed &= is_right
            print(f"{name} in {precision}: {'right' if is_right else 'WRONG'} ({seconds:.0f} s)")
            print(f"  It ran on {model.describe()}.", *faults)
            print("  Errors:", ", ".join(f"{case} {error:.1e}" for case, error in errors.items()))
    return passed


def _with_random_norms(network: nn.Module) -> nn.Module:
    """A norm starts with weights of 1 and biases of 0, which would hide a mix-up of channels."""
    for weight in network.parameters():
        if weight.ndim == 1:
            weight.add_(0.2 * torch.randn_like(weight))
    return network


@torch.no_grad()
def _errors(model: nn.Module, network: nn.Module, precision: str) -> Iterator[tuple[str, float]]:
    exact = Plain(copy.deepcopy(network).double())

    def error(images: Tensor) -> float:
        images = images.to(DEVICE)
        expected = exact(images.double())
        return float((model(images) - expected).abs().max() / expected.abs().max())

    for case in ("first call", "second call", "capture", "replay"):
        yield case, error(torch.rand(2, 3, 75, 85))
    if precision == "float32":
        yield "inputs up to 65,535", error(65_535 * probe_images(3, 1, 75, 85))
    examined = cast(FastPath, model.forward).examined
    assert examined is not None
    examined.limit_to(STRIP_PIXELS)
    yield "strips", error(probe_images(3, 1, 330, 100))


def _kernel_faults(model: nn.Module) -> list[str]:
    """A fallback gives a right result, and so would hide that a kernel of ours is wrong."""
    if unsupported_reason(DEVICE):
        return []
    faults = cast(FastPath, model.forward).faults.items()
    return [
        f"The Triton path failed in {precision}: {fault}."
        for (kind, precision, _), fault in faults
        if kind is TritonKernels and fault
    ]


def time_inference() -> bool:
    """Times the paper's grid and 1080p, and then the kernels, since the profiler slows launches."""
    passed = _upscales_like_the_cpu()
    cells = [(name, paper_input(PUBLISHED[name].scale)) for name in GRID]
    cells += [(name, (1080, 1920)) for name in GRID if name.endswith("x2")]
    if not ON_GPU:
        cells = [("LMLT_Tiny_x4", (64, 64)), ("ESCANet_Base_x2", (64, 64))]
    row = "{:<38}{:>9}{:>8}{:>10}{:>10}{:>10}  {}"
    print(row.format("", "ms", "Spread", "Frames/s", "Plain ms", "Speed-up", "Path"))
    for label, network, images, precision in _cases(cells):
        result = _against_plain(network, images, precision)
        ours = result.rows[OURS]
        plain = result.rows.get(PLAIN)
        own = [f"{ours.seconds * 1e3:,.2f}", f"{ours.spread:.0%}", f"{1 / ours.seconds:,.1f}"]
        other = [f"{plain.seconds * 1e3:,.1f}", f"{plain.ratio:.2f}"] if plain else ["too big", ""]
        print(row.format(label, *own, *other, result.path))
        if ours.difference is not None and not ours.difference <= LIMITS[precision]:
            print(f"  WRONG: it is {ours.difference:.1e} off the plain network.")
            passed = False
    for label, network, images, precision in _cases([c for c in cells if c[0].endswith("x2")]):
        call = partial(accelerate(network, precision), images)
        for _ in range(SETTLING_CALLS):
            call()
        print(f"\n{label}\n{kernel_table(call)}")
    return passed


def _cases(
    cells: list[tuple[str, tuple[int, int]]],
) -> Iterator[tuple[str, nn.Module, Tensor, str]]:
    for name, (height, width) in cells:
        images = torch.rand(1, 3, height, width, device=DEVICE)
        for precision in LIMITS:
            network = untrained(name).network.to(DEVICE)
            yield f"{name} {width}x{height} {precision}", network, images, precision


def _against_plain(network: nn.Module, images: Tensor, precision: str) -> Result:
    with suppress(torch.OutOfMemoryError):  # ours goes on in strips, but the plain network cannot
        return bench_inference(
            network,
            images,
            precision=precision,
            against=[PLAIN],
            others={},
            rounds=ROUNDS,
            with_memory=False,
        )
    return bench_inference(
        network,
        images,
        precision=precision,
        against=[],
        others={},
        rounds=ROUNDS,
        with_memory=False,
    )


def _upscales_like_the_cpu() -> bool:
    """Runs trained weights on a real photo, in the precision that `upscale` picks."""
    photo = skimage.data.astronaut()[40:200, 130:320]
    expected = lmlt_arch.upscale(photo, lmlt_arch.load("LMLT_Tiny_photo_x2")).astype(int)
    model = lmlt_arch.load("LMLT_Tiny_photo_x2", device=DEVICE)
    results = [lmlt_arch.upscale(photo, model) for _ in range(SETTLING_CALLS + 1)]
    levels = int(np.abs(np.stack(results) - expected).max())
    print(f"A photo is within {levels} grey levels of the CPU's, on {model.describe(True)}.\n")
    return levels <= 1


def time_training(forced: list[str]) -> bool:
    """Takes the dry run of `basicsr train`, and times its step once standard input has ended."""
    forced = ["datasets:val=~", *forced]
    if not ON_GPU:
        forced += ["datasets:train:batch_size_per_gpu=3", "network_g:n_blocks=1"]
    with planned(Request(RECIPE, True, forced, "none", runs=False)) as plan:
        start = time.monotonic()
        dry_run(plan)
        print(f"The dry run took {time.monotonic() - start:.0f} s, with any compiling.")
        print(*plan.choices, *plan.notes, sep="\n")
        with silenced():
            model = cast(SRModel, build_model(plan))
        model.update_learning_rate(1)  # the iteration decides on the micro-batches
        model.feed_data(batch_after(plan, 0, DEVICE))
    train = plan.options.train
    print(f"precision: {train.precision}, compile: {train.compile}, kernel: {train.kernel}")
    step = partial(model.optimize_parameters, 1)
    step()

    sys.stdin.read()  # the other processes have ended
    peak = Peak(DEVICE)
    peak.restart()
    ours = time_step(step, ROUNDS, peak)
    model.stop_if_diverged()
    memory = f", {ours.peak_bytes / 1e9:.1f} GB" if ours.peak_bytes else ""
    print(f"\nOur step: {ours.seconds * 1e3:,.1f} ms, spread {ours.spread:.0%}{memory}")
    _time_authors_step(model, ours)
    print(f"\n{kernel_table(step)}")
    return True


def _time_authors_step(model: SRModel, ours: Timing) -> None:
    """It needs more memory than ours, so it takes micro-batches only where it has to."""
    config = model.run_config
    fitted = config.fitted_micro_batches
    patches = len(model.lq)
    while patches:
        config.fitted_micro_batches = {1: patches}
        with suppress(torch.OutOfMemoryError):
            theirs = time_step(authors_step(model), ROUNDS, Peak(DEVICE))
            print(
                f"The authors' step, {patches} patches at a time: {theirs.seconds * 1e3:,.1f} ms, "
                f"spread {theirs.spread:.0%}. Our speed-up: {theirs.seconds / ours.seconds:.2f}"
            )
            break
        patches //= 2
    config.fitted_micro_batches = fitted


def kernel_table(call: Callable[[], object]) -> str:
    """Returns the time of each GPU kernel in one call. On a CPU, it lists the operators."""
    with profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU]) as trace:
        for _ in range(PROFILED_CALLS):
            call()
        synchronize(DEVICE)
    kernels = []
    for event in trace.key_averages():
        if event.device_type == (DeviceType.CUDA if ON_GPU else DeviceType.CPU):
            microseconds = event.self_device_time_total if ON_GPU else event.self_cpu_time_total
            kernels.append((microseconds / 1e3, event.count, event.key[:90]))
    total = sum(ms for ms, _, _ in kernels)
    if not total:
        return "The profiler saw no kernel."
    shown = sorted((each for each in kernels if each[0] >= SMALLEST_SHARE * total), reverse=True)
    shown.append((total, sum(count for _, count, _ in kernels), "All, with the smaller ones"))
    rows = [
        [name, count / PROFILED_CALLS, ms / PROFILED_CALLS, ms / total] for ms, count, name in shown
    ]
    return tabulate(rows, ["Kernel", "Launches", "ms", "Share"], floatfmt=("", ".0f", ".3f", ".1%"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["check", "inference", "training"])
    parser.add_argument("words", nargs="*", help="models to check, or keys to force in training")
    arguments = parser.parse_args()
    # As torch sets them for its own CUDA graphs, which can crash a profiler that starts again.
    os.environ.update(TEARDOWN_CUPTI="0", DISABLE_CUPTI_LAZY_REINIT="1")
    torch.manual_seed(0)
    if arguments.part == "check":
        passed = check(arguments.words)
    elif arguments.part == "inference":
        passed = time_inference()
    else:
        passed = time_training(arguments.words)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
