"""Times the fast path against the plain network and other runtimes, in one run."""

import copy
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.analysis.bench import LIMIT, OURS, PLAIN
from lmlt_arch.analysis.bench.memory import SETTLING_CALLS, footprint
from lmlt_arch.analysis.bench.peers import PEERS, Runner, eager
from lmlt_arch.analysis.bench.plain import Plain
from lmlt_arch.common.errors import first_line
from lmlt_arch.engine.devices import PRECISIONS, arithmetic
from lmlt_arch.engine.fast_path import accelerate
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.engine.timing import alternate
from lmlt_arch.engine.training import ready_for_training
from lmlt_arch.losses.fft_loss import FFTLoss
from lmlt_arch.weights.cost import multiply_adds

TRAINING_SHAPE = (8, 3, 64, 64)


@dataclass
class Row:
    seconds: float  # the median
    spread: float  # slowest less fastest, over the median
    ratio: float  # its time over ours
    difference: float | None = None  # the largest, from the plain network's output
    peak_bytes: int | None = None
    first_call_seconds: float | None = None
    form: str | None = None  # of the network, that another runtime was fastest on


@dataclass
class Result:
    path: str
    rows: dict[str, Row] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def _rows(times: dict[str, list[float]]) -> dict[str, Row]:
    medians = {name: statistics.median(values) for name, values in times.items()}
    return {
        name: Row(median, (max(times[name]) - min(times[name])) / median, median / medians[OURS])
        for name, median in medians.items()
    }


def _limit(device: torch.device, precision: str) -> tuple[Runner, int]:
    """Returns one large convolution as the machine's speed limit, with its multiply-adds."""
    channels = 192
    side = 192 if device.type == "cpu" else 1024
    dtype = PRECISIONS[precision]
    x = torch.rand(1, side, side, channels, device=device, dtype=dtype).permute(0, 3, 1, 2)
    kernel = torch.rand(channels, 3, 3, channels, device=device, dtype=dtype).permute(0, 3, 1, 2)
    return lambda: F.conv2d(x, kernel, padding=1), side * side * kernel.numel()


@torch.no_grad()
def bench_inference(
    network: nn.Module,
    images: Tensor,
    precision: str,
    against: list[str],
    others: dict[str, nn.Module],
    rounds: int,
    with_memory: bool,
) -> Result:
    """Times inference. `against` names runtimes, and `others` are different networks to time."""
    ours = accelerate(copy.deepcopy(network), precision)
    modules = {OURS: ours} | ({PLAIN: Plain(network)} if PLAIN in against else {})
    runners: dict[str, Runner] = {name: eager(m, images, "float32") for name, m in modules.items()}
    if images.is_cuda:
        for _ in range(SETTLING_CALLS):
            ours(images)
    result = Result(ours.describe())
    forms: dict[str, list[str]] = {}  # of each other runtime
    with arithmetic(images.device, "float32"):
        outputs = {name: run().cpu() for name, run in runners.items()}
        for name in (name for name in against if name in PEERS):
            try:
                found = PEERS[name](Plain(network), images, precision)
                outputs |= {f"{name} {form}": run().cpu().clone() for form, run in found.items()}
            except Exception as error:  # one runtime's failure should not cost the whole table
                result.skipped[name] = first_line(error)
                continue
            runners |= {f"{name} {form}": run for form, run in found.items()}
            forms[name] = list(found)
        gaps = {}
        if PLAIN in outputs:
            expected = outputs.pop(PLAIN)
            gaps = {name: float((out - expected).abs().max()) for name, out in outputs.items()}
            del expected
        del outputs
        runners |= {name: eager(module, images, precision) for name, module in others.items()}
        runners[LIMIT], convolution = _limit(images.device, precision)
    # The plain network is timed as its authors run it, which on a GPU lets cuDNN use TF32.
    exact = arithmetic(images.device, "float32")
    runners = {name: run if name in (OURS, PLAIN) else exact(run) for name, run in runners.items()}
    cold = [*others, LIMIT]
    if images.is_cuda and PLAIN in runners:
        cold.append(PLAIN)
    for name in cold:
        runners[name]()  # to warm up
    times = alternate(runners, rounds, images.device)

    share = len(images) * multiply_adds(network, *images.shape[-2:]) / convolution
    rows = _rows(times | {LIMIT: [seconds * share for seconds in times[LIMIT]]})
    for name, gap in gaps.items():
        rows[name].difference = gap
    result.rows = {name: rows.pop(name) for name in modules}
    for name, tried in forms.items():
        candidates = [replace(rows.pop(f"{name} {form}"), form=form) for form in tried]
        result.rows[name] = min(candidates, key=lambda row: row.seconds)
    result.rows |= rows
    if with_memory:
        for name, module in modules.items():
            measured = footprint(module, images.shape, images.device)
            result.rows[name].peak_bytes = measured.peak_bytes
            result.rows[name].first_call_seconds = measured.first_call_seconds
    return result


def bench_training(network: nn.Module, images: Tensor, rounds: int) -> Result:
    """Times a float32 training step with both losses and Adam."""
    gt = torch.rand_like(F.interpolate(images, scale_factor=geometry_of(network).scale))

    fft = FFTLoss(0.05)

    def stepper(module: nn.Module) -> Callable[[], None]:
        module.train().requires_grad_(True)
        optimizer = torch.optim.Adam(module.parameters(), 1e-4)

        def step() -> None:
            optimizer.zero_grad()
            output = module(images)
            (F.l1_loss(output, gt) + fft(output, gt)).backward()
            optimizer.step()

        step()
        return step

    ours = copy.deepcopy(network)
    plain = Plain(copy.deepcopy(network))
    ready_for_training(ours, "float32", "auto")
    steps = {OURS: stepper(ours), PLAIN: stepper(plain)}
    return Result(
        f"a float32 training step of batch {len(images)}",
        _rows(alternate(steps, rounds, images.device)),
    )
