"""The training step: it never waits for the device, and it compiles whole."""

from pathlib import Path

import pytest
import torch
from forked import two_ranks
from helpers import (
    checkpoint,
    logged,
    logged_steps,
    on,
    saved,
    scoring_file,
    train_file,
    weight_gap,
)
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lmlt_arch.archs.escanet_arch import CoarseGrid, ESCANet
from lmlt_arch.archs.lmlt_arch import pool
from lmlt_arch.models.sr_model import SRModel
from lmlt_arch.training.between_iterations import BetweenIterations

LMLT = {"type": "LMLT", "dim": 36, "n_blocks": 1, "scale": 2}
QUIET = {"logger__print_freq": 6, "logger__save_checkpoint_freq": 99, "val__val_freq": 99}
SETTLED = 4  # until this iteration, a teacher on a GPU checks its kernels and captures a graph
EVERYDAY = {"train__grad_clip": 0.1, "train__losses": [{"type": "MSELoss", "teacher": "net.pth"}]}


class Reads(TorchDispatchMode):
    """The operators that hand a value, or a size that depends on values, to the host."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
            self.found.append(str(function))
        return function(*args, **kwargs or {})


class Copies(TorchFunctionMode):
    """On a CPU, these reach no operator."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.cpu):
            self.found.append(function.__name__)
        return function(*args, **kwargs or {})


def watch_steps(patch):
    """What each step reads, from the request for its batch to the request for the next."""
    reads = Reads()
    by_step = {}
    usual = BetweenIterations.next_batch
    copies = Copies(reads.found)

    def watched(between):
        by_step.setdefault(between.done, []).extend(reads.found)
        reads.found.clear()
        if between.model.device.type == "cuda":  # there, torch itself can tell
            torch.cuda.set_sync_debug_mode("error" if SETTLED <= between.done < 5 else "default")
        return usual(between)

    patch(BetweenIterations, "next_batch", watched)
    return reads, copies, by_step


@pytest.mark.parametrize(
    "changes",
    [{"network_g": LMLT}, {"train__precision": "float16"}]
    + [{"train__precision": "bfloat16", "train__micro_batch_size": 1}]
    + [{"train__optim_g": {"type": "SGD", "lr": 0.01, "momentum": 0.9}}]
    + [EVERYDAY, EVERYDAY | {"train__precision": "float16"}],
    ids=str,
)
def test_nothing_is_read_between_log_lines(changes, data, basicsr, monkeypatch, device):
    checkpoint(ESCANet(8, 1, 2))
    reads, copies, by_step = watch_steps(monkeypatch.setattr)
    with reads, copies:
        basicsr("train", "-opt", train_file(data, steps=7, **QUIET, **on(device), **changes))
    first = SETTLED if device.type == "cuda" else 1
    assert not any(by_step[step] for step in range(first, 6)) and "tolist" in by_step[6]


WATCHED = """
from models import test_step
reads, copies, by_step = test_step.watch_steps(setattr)
reads.__enter__(), copies.__enter__()
destroy = test_step.torch.distributed.destroy_process_group
def report():
    print("read", [by_step[step] for step in (3, 4, 5)], flush=True), destroy()
test_step.torch.distributed.destroy_process_group = report
"""


@pytest.mark.slow
def test_nothing_is_read_between_log_lines_under_ddp(data):
    file = train_file(data, steps=7, **QUIET)
    for rank in two_ranks("train", "-opt", file, prelude=WATCHED):
        assert "read [[], [], []]" in rank.finish(), rank.text[-2000:]


@pytest.mark.parametrize(
    "changes",
    [{}, {"train__precision": "float16"}, {"train__optim_g": {"type": "SGD", "lr": 0.01}}]
    + [{"train__grad_clip": 0.1, "train__optim_g": {"type": "SGD", "lr": 0.01}}],
    ids=str,
)
@pytest.mark.parametrize(
    "next_read", ["logger__print_freq", "logger__save_checkpoint_freq", "val__val_freq"]
)
def test_an_unseen_nan_reaches_no_weight_and_no_file(
    changes, next_read, data, basicsr, monkeypatch, device
):
    step = SRModel.optimize_parameters
    weights = {}

    def poisoned(model, current_iter):
        if current_iter == 2:
            model.lq[0, 0, 0, 0] = torch.nan
        step(model, current_iter)
        weights[current_iter] = torch.cat([p.detach().flatten() for p in model.net_g.parameters()])

    monkeypatch.setattr(SRModel, "optimize_parameters", poisoned)
    file = train_file(data, **QUIET | {next_read: 4}, **on(device), **changes)
    assert "is not finite (nan) at iteration 2" in basicsr.refuses("train", "-opt", file)
    assert torch.equal(weights[4], weights[1]) and 5 not in weights
    assert not list(Path("experiments/run").glob("*/*"))


def test_the_optimizer_is_fused_unless_the_file_decides(data, basicsr):
    for name, fused, own in (("a", True, {}), ("b", None, {"train__optim_g__foreach": True})):
        basicsr("train", "-opt", train_file(data, name=name, **own))
        state = torch.load(f"experiments/{name}/training_states/8.state")
        assert state["optimizers"][0]["param_groups"][0]["fused"] is fused
    assert weight_gap(saved("a"), saved("b")) < 1e-4


COUNTED = """
import torch
from torch._dynamo.backends.debugging import aot_eager
def counted(graph, inputs):
    called = {getattr(node.target, "__name__", "") for node in graph.graph.nodes}
    print("graph", *{"fft_rfft2", "l1_loss", "conv2d"} & called)
    return aot_eager(graph, inputs)
usual = torch.compile
torch.compile = lambda f, mode, **more: usual(f, backend=counted, fullgraph=True, **more)
"""


@pytest.mark.slow
def test_under_ddp_the_network_and_its_losses_are_one_graph(data):
    wide = {"network_g__dim": 256, "train__optim_g": {"type": "SGD", "lr": 0.01}}  # two buckets
    checkpoint(ESCANet(8, 1, 2))
    file = train_file(data, steps=3, datasets__val=None, **wide, **EVERYDAY)
    for rank in two_ranks(
        "train", "-opt", file, "--force_yml", "train:compile=true", prelude=COUNTED
    ):
        graphs = [line for line in rank.finish().splitlines() if line.startswith("graph")]
        assert [len(line.split()) for line in graphs] == [4], rank.text[-2000:]
    for rank in two_ranks("train", "-opt", file, "--force_yml", "name=eager"):
        rank.finish()
    assert weight_gap(saved(), saved("eager")) < 1e-5


@pytest.mark.slow
def test_compiled_training_matches_resumes_and_saves_plain_keys(data, basicsr, device):
    """On a GPU, with CUDA graphs and the Triton kernel."""
    eager = on(device) | ({"network_g": LMLT} if device.type == "cuda" else {})
    right = basicsr("train", "-opt", train_file(data, name="eager", **eager))
    kernel = "triton" if device.type == "cuda" else "auto"
    file = train_file(data, train__compile=True, train__kernel=kernel, **eager)
    counters = torch._dynamo.utils.counters
    counters.clear()
    log = basicsr("train", "-opt", file, "--force_yml", "train:total_iter=4")
    log += basicsr("train", "-opt", file, "--auto_resume")
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]
    tolerance = 1e-2 if device.type == "cuda" else 1e-3  # cuDNN trains in TF32
    assert logged(log, "l_pix") == pytest.approx(logged(right, "l_pix"), rel=tolerance)
    assert saved()["params"].keys() == saved("eager")["params"].keys()


def pooling_gradients(pools, x):
    x = x.detach().requires_grad_()
    outputs = pools(x)
    marks = [torch.arange(1.0, y.numel() + 1, device=x.device).view(y.shape) for y in outputs]
    return *outputs, *torch.autograd.grad(outputs, x, marks)


def our_pools(x):
    return pool(x[0], 8), CoarseGrid().pool(x[1])


def torch_pools(x):
    grid = [side // 8 for side in x.shape[-2:]]
    return F.max_pool2d(x[0], 8), F.adaptive_max_pool2d(x[1], grid)


def test_pooling_is_torchs_own_even_among_ties():
    torch.manual_seed(0)
    for h, w in torch.randint(8, 70, (30, 2)).tolist():
        x = torch.randint(20, (2, 2, 3, h, w)).float()
        assert all(map(torch.equal, *(pooling_gradients(p, x) for p in (our_pools, torch_pools))))


@pytest.mark.slow
def test_compiled_pooling_sends_gradients_to_the_right_pixels(device):
    """With H innermost, as the compiler lays out the features of LMLT's second block."""
    torch.manual_seed(0)
    x = torch.randn(2, 1, 2, 24, 16, device=device).mT
    found = pooling_gradients(torch.compile(our_pools), x)
    assert all(map(torch.equal, found, pooling_gradients(torch_pools, x)))


def test_train_resume_test_and_upscale(data, basicsr, device):
    file = train_file(data, datasets__train__num_worker_per_gpu=2, **on(device))
    log = basicsr("train", "-opt", file, "--force_yml", "train:total_iter=4")
    log += basicsr("train", "-opt", file, "--auto_resume")
    assert logged_steps(log) == list(range(1, 9))
    assert f"Training on {'1 GPU' if device.type == 'cuda' else 'the CPU'}" in log
    weights = "experiments/run/models/net_g_latest.pth"
    for gpus in {0, on(device)["num_gpu"]}:
        scores = basicsr("test", "-opt", scoring_file(data, weights, num_gpu=gpus))
        assert logged(scores, "# psnr") == pytest.approx(logged(log, "# psnr")[-1:], abs=1e-3)
    basicsr(
        "upscale", data / "HR/0.png", "-o", "large.png", "--weights", weights, "--device", device
    )
    assert Path("large.png").exists()
