"""Measures the latency, peak memory and activations of every tested network, side by side."""

import json
import statistics
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import trange

from lmlt_arch.analysis.report.runs import Run
from lmlt_arch.common.errors import UserError, as_user_error
from lmlt_arch.engine.devices import arithmetic
from lmlt_arch.engine.geometry import any_size, geometry_of, measure
from lmlt_arch.engine.memory import LiveTensors
from lmlt_arch.engine.timing import alternate
from lmlt_arch.upscaling.pixels import self_ensemble
from lmlt_arch.weights.building import build_network
from lmlt_arch.weights.checkpoints import Fit, read_checkpoint
from lmlt_arch.weights.cost import activations, count_parameters, paper_input
from lmlt_arch.weights.fusing import fused

WARM_UP = 2  # calls


@torch.no_grad()
def with_efficiency(
    runs: list[Run], size: tuple[int, int] | None, rounds: int, device: torch.device
) -> list[Run]:
    """Every network runs its own `forward` in float32, so that our kernels favour none."""
    calls: dict[str, Callable[[], object]] = {}
    costs = {}
    for key, run in {_key(run): run for run in runs}.items():
        try:
            with as_user_error("measuring it failed"), redirect_stdout(sys.stderr):
                network = _network_of(run).to(device)
                shape = (1, geometry_of(network).channels, *(size or paper_input(run.scale)))
                image = torch.rand(shape, device=device)
                call = partial(self_ensemble, network) if run.self_ensemble else network
                with arithmetic(device, "float32"):
                    costs[key] = _peak_bytes(network, call, image), activations(network)
                calls[key] = partial(call, image)
        except UserError as error:
            print(f"Warning: {run.name} gets no latency. {error}", file=sys.stderr)
    with arithmetic(device, "float32"):
        bar = trange(WARM_UP + rounds, unit="round", disable=None)
        times = [alternate(calls, 1, device) for _ in bar][WARM_UP:]
    found = {
        key: {
            "latency": statistics.median(each[key][0] for each in times),
            "memory": peak,
            "activations": count,
        }
        for key, (peak, count) in costs.items()
    }
    return [replace(run, efficiency=found.get(_key(run), {})) for run in runs]


def describe(size: tuple[int, int] | None, rounds: int, device: torch.device) -> str:
    """Returns the sentence that a table's caption needs."""
    threads = f"the CPU with {torch.get_num_threads()} threads"
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    image = f"a {size[1]}x{size[0]} input" if size else "a 1280x720 output"
    return (
        f"Latency (the median of {rounds} alternating rounds) and peak memory are for {image}, in "
        f"float32 with eager PyTorch {torch.__version__} on "
        f"{threads if device.type == 'cpu' else where}. Activations are for a 256x256 input."
    )


def _key(run: Run) -> str:
    return json.dumps([run.network_g, run.parameters, run.self_ensemble], sort_keys=True)


def _network_of(run: Run) -> nn.Module:
    network = build_network(run.network_g).eval().requires_grad_(False)
    with suppress(UserError):  # they may be gone, and they seldom change the time
        state = read_checkpoint(Path(run.weights)).state
        network.load_state_dict(Fit.of(network, state).matching, strict=False)
    merged = fused(any_size(network, measure(network, run.network_g)))
    if run.parameters not in map(count_parameters, (network, merged)):
        raise UserError("Its code has changed since its test. Run `basicsr test` again.")
    return merged


def _peak_bytes(network: nn.Module, call: Callable[[Tensor], object], image: Tensor) -> int:
    """Counts the weights, the input, and the most that one call holds at once."""
    held = sum(tensor.nbytes for tensor in (image, *network.parameters(), *network.buffers()))
    if image.is_cuda:  # the allocator also sees cuDNN's workspaces
        call(image)
        torch.cuda.reset_peak_memory_stats(image.device)
        before = torch.cuda.memory_allocated(image.device)
        call(image)
        return held + torch.cuda.max_memory_allocated(image.device) - before
    live = [0]
    with LiveTensors(live.append):
        call(image)
    return held + max(live)
