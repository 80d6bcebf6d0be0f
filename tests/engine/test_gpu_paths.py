"""Which back end a GPU gets, and the CUDA graphs around it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from unittest.mock import Mock

import pytest
import torch
from helpers import answer_key, checkpoint, fast, gap, photo, scrambled
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lmlt_arch import LMLT, ESCANet, load, upscale
from lmlt_arch.engine import fast_path, pytorch_backends
from lmlt_arch.engine.gpu import graphs, inference
from lmlt_arch.engine.gpu.inference import TritonKernels
from lmlt_arch.engine.pytorch_backends import Strips, WholeImage
from lmlt_arch.engine.structure import Unmodified, examine

SMALL, HD, UHD = (torch.empty(1, 3, h, h * 16 // 9, device="meta") for h in (180, 1080, 2160))


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Networks claim to be on CUDA. Nothing runs, and the returned mock stands for the check."""
    monkeypatch.setattr(Unmodified, "device", torch.device("cuda", 0))
    monkeypatch.setattr(fast_path, "_check_images", lambda *_: None)
    monkeypatch.setattr(inference, "unsupported_reason", lambda _: None)
    monkeypatch.setattr(fast_path, "is_float16_faster", lambda _: True)
    check = Mock(return_value=None)
    monkeypatch.setattr(fast_path, "disagreement", check)
    return check


def chosen(model, *inputs):
    return [model.forward.with_backend(images, False, type) for images in inputs]


def test_triton_is_the_default_but_one_small_image_waits_for_no_compiler(pretend_gpu):
    model = fast(LMLT())
    assert "fused Triton" in model.describe() and not pretend_gpu.called
    assert chosen(model, SMALL, SMALL, UHD, SMALL) == [WholeImage, *[TritonKernels] * 3]
    assert pretend_gpu.call_count == 2  # each back end is checked once
    assert chosen(fast(LMLT()), UHD) == [TritonKernels]
    assert chosen(fast(ESCANet()), HD, HD, UHD) == [Strips, TritonKernels, Strips]
    assert chosen(fast(LMLT(heads=3)), SMALL, SMALL, UHD) == [WholeImage, WholeImage, Strips]


def test_the_kernels_can_be_demanded_or_switched_off(pretend_gpu, monkeypatch):
    monkeypatch.setenv("LMLT_ARCH_KERNEL", "off")
    assert chosen(fast(LMLT()), SMALL, SMALL) == [WholeImage] * 2
    monkeypatch.setenv("LMLT_ARCH_KERNEL", "triton")
    assert chosen(fast(LMLT()), SMALL) == [TritonKernels]
    pretend_gpu.return_value = "it differs"
    with pytest.raises(ValueError, match="triton cannot run on cuda:0: it differs"):
        chosen(fast(LMLT()), SMALL)


@pytest.mark.parametrize("fault", ["too old", "no C compiler", "it differs"])
def test_the_next_back_end_runs_and_the_log_says_why(
    fault, pretend_gpu, warnings_logged, monkeypatch
):
    def check(candidate, _):
        if isinstance(candidate, TritonKernels) and fault == "no C compiler":
            raise RuntimeError(fault)
        return fault if isinstance(candidate, TritonKernels) else None

    pretend_gpu.side_effect = check
    if fault == "too old":
        monkeypatch.setattr(inference, "unsupported_reason", lambda _: fault)
    model = fast(LMLT())
    assert chosen(model, SMALL, SMALL, SMALL, UHD) == [WholeImage] * 3 + [Strips]
    assert warnings_logged == [f"Not using the fused Triton path on cuda:0: {fault}"]
    assert "PyTorch path" in model.describe()


def test_a_full_gpu_is_not_held_against_a_back_end(pretend_gpu):
    model = fast(LMLT())
    pretend_gpu.side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        chosen(model, UHD)
    pretend_gpu.side_effect = None
    assert chosen(model, UHD) == [TritonKernels]


def test_half_precision_is_for_8_bit_results_unless_another_is_named(pretend_gpu):
    for settings, expected in (({}, "float16"), ({"precision": "float32"}, "float32")):
        path = load(checkpoint(LMLT(8, 1)), **settings).forward
        found = [path.with_backend(UHD, bits, attrgetter("precision")) for bits in (True, False)]
        assert found == [expected, "float32"]


def test_a_gpu_that_is_slower_in_float16_stays_in_float32(pretend_gpu, monkeypatch):
    monkeypatch.setattr(fast_path, "is_float16_faster", lambda _: False)
    assert "in float32" in load(checkpoint(LMLT(8, 1))).describe(eight_bits=True)


def test_strips_are_sized_by_the_free_memory_before_any_error(pretend_gpu, monkeypatch):
    def strip_pixels(free):
        monkeypatch.setattr(pytorch_backends, "free_bytes", lambda _: free)
        return Strips(examine(LMLT(84).eval()), "float32").strip_pixels

    assert strip_pixels(80e9) == 1 << 20
    assert strip_pixels(4e9) == pytest.approx(4 * strip_pixels(1e9), abs=4)


def test_upscale_on_a_gpu_stays_within_a_grey_level(device, published_weights):
    for name in ("LMLT_Tiny_x4", "ESCANet_Base_x3"):
        weights = published_weights / f"{name}.pth"
        pixels = photo(50, 70) // 2 + 64
        expected = upscale(pixels, load(weights))
        model = load(weights, device=device)
        for _ in range(4):  # PyTorch's operators, the kernels, a capture and a replay
            assert gap(upscale(pixels, model), expected) <= 1
        assert not any(model.forward.faults.values())


@pytest.mark.parametrize("kind", [Strips, WholeImage])
def test_a_large_batch_goes_through_in_parts(kind, device):
    network = scrambled(LMLT(8, 1))
    images = torch.rand(5, 3, 70, 9)
    expected = answer_key(network, images)
    runner = kind(examine(network.to(device)), "float32", max_pixels=2 * 128 * 64)
    runner.strips = Mock(wraps=runner.strips)
    assert gap(runner.run(images.to(device)).cpu(), expected) < 1e-5
    assert [len(call.args[0]) for call in runner.strips.call_args_list] == [2, 2, 1]


class RecordedGraph(TorchDispatchMode):
    """A CUDA graph for the CPU: it repeats the same operators on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in function.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.calls.append((function, args, kwargs or {}, result := function(*args, **kwargs or {})))
        return result

    def replay(self):
        for function, args, kwargs, results in self.calls:
            again = function(*args, **kwargs)
            for kept, new in zip(tree_leaves(results), tree_leaves(again), strict=True):
                if not function.is_view:
                    kept.copy_(new)


@pytest.fixture
def with_graphs(device, monkeypatch):
    @contextmanager
    def capture(graph, **_):
        with graph:
            yield

    if device.type == "cpu":
        monkeypatch.setattr(graphs, "captures_on", lambda _: True)
        monkeypatch.setattr(graphs, "_capture_stream", Mock())
        parts = {"CUDAGraph": RecordedGraph, "graph": capture, "stream": nullcontext}
        for name, part in (parts | {"Event": Mock, "current_stream": Mock}).items():
            monkeypatch.setattr(torch.cuda, name, part)


def captured(cache):
    return [tuple(size[2:]) for size, shape in cache.shapes.items() if shape.graph]


NETWORKS = {
    "LMLT": lambda: LMLT(8, 1),
    "a variant": lambda: LMLT(8, 1, position="rpe"),
    "ESCANet": lambda: ESCANet(8, 1),
}


@pytest.mark.parametrize("build", NETWORKS.values(), ids=NETWORKS)
def test_a_replay_sees_new_images_and_weights_and_keeps_no_result(build, device, with_graphs):
    network = scrambled(build()).to(device)
    runner = WholeImage(examine(network), "float32")
    outputs = []
    expected = []
    for call in range(5):
        images = torch.rand(1, 3, 9, 12, device=device)
        for parameter in list(network.parameters())[::4]:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
        with torch.inference_mode(call < 2):
            outputs.append(runner.run(images))
        expected.append(answer_key(network, images))
        assert captured(runner.graphs) == ([(9, 12)] if call > 0 else [])
    assert max(map(gap, outputs, expected)) < 1e-4


def test_the_graphs_that_are_kept_have_limits(device, with_graphs):
    cache = graphs.GraphCache()

    def run(*sizes):
        for h, w in sizes:
            images = torch.rand(1, 1, h, w, device=device)
            if cache.takes(images, h * w):
                assert torch.equal(cache.run(torch.neg, images, h * w), -images)

    run(*[(1, w) for w in (1, 1, 2, 2, 3, 3, 4, 4, 1, 5, 5)])
    assert captured(cache) == [(1, 3), (1, 4), (1, 1), (1, 5)]
    run(*[(600, 600)] * 2, *[(500, 500)] * 2, *[(1000, 1000)] * 2)
    assert captured(cache) == [(500, 500)]


def test_threads_get_their_own_results(device, with_graphs):
    runner = WholeImage(examine(scrambled(ESCANet(8, 1)).to(device)), "float32")
    images = torch.rand(12, 1, 3, 20, 20, device=device)
    start = threading.Barrier(3)

    def run(image):
        start.wait()
        return runner.run(image)

    with ThreadPoolExecutor(3) as pool:
        outputs = torch.cat([*pool.map(run, images)])
    assert captured(runner.graphs) and gap(outputs, runner.found.network(images[:, 0])) < 1e-3


def test_a_graph_that_replays_wrongly_is_dropped(device, with_graphs, warnings_logged):
    cache = graphs.GraphCache()
    calls = []

    def counting(images):
        calls.append(1)
        return images + len(calls)  # a graph would keep one number for good

    zeros = torch.zeros(1, 1, 1, 1, device=device)
    assert [cache.run(counting, zeros, 1).item() for _ in range(2)] == [1, 2]
    assert not cache.takes(zeros, 1) and "another result" in warnings_logged[0]


def test_a_model_that_moves_lets_go_of_its_graphs(device):
    model = fast(scrambled(LMLT(8, 1))).to(device)
    model(torch.rand(1, 3, 9, 9, device=device))
    assert model.to(device).forward.examined and not model.double().forward.examined
