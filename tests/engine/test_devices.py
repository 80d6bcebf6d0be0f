"""What differs on GPUs. GPUs that are not here are mocked."""

import shutil
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from forked import Forked
from helpers import (
    REPOSITORY,
    answer_key,
    checkpoint,
    fast,
    free_port,
    gap,
    only_on_linux,
    pairs,
    scrambled,
    train_file,
)
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lmlt_arch import LMLT, ESCANet, load
from lmlt_arch.analysis.bench.plain import Plain
from lmlt_arch.config.schema import Options
from lmlt_arch.engine import placing
from lmlt_arch.engine.cpu import native
from lmlt_arch.engine.devices import without_tf32
from lmlt_arch.engine.pytorch_backends import Strips, WholeImage
from lmlt_arch.engine.structure import examine
from lmlt_arch.families.escanet import strips as escanet_strips
from lmlt_arch.families.lmlt import strips
from lmlt_arch.models import base_model
from lmlt_arch.training import Request, job
from lmlt_arch.training.plan import planned


@pytest.fixture
def eight_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H200")


def shipped_plan(data, *forced):
    roots = [f"datasets:train:{k}={v}" for k, v in pairs(data, lmdb=True).items() if "root" in k]
    small = [
        "datasets:val=~",
        "datasets:train:gt_size=32",
        "datasets:train:dataset_enlarge_ratio=99",
    ]
    file = REPOSITORY / "options/train_LMLT_Tiny_x2.yml"
    with planned(Request(file, forced=[*roots, *small, *forced])) as plan:
        return plan


def test_the_shipped_batch_is_64_on_eight_gpus_and_another_is_announced(data, eight_gpus):
    plan = shipped_plan(data)
    assert (
        plan.describe_devices()
        == "Training on 1 GPU (H200) of this machine's 8, with a total batch of 64."
    )
    assert plan.batch == 64 and not plan.notes
    plan = shipped_plan(data, "num_gpu=auto")
    assert "total batch of 64 (8 x 8)" in plan.describe_devices() and plan.batch == 64
    plan = shipped_plan(data, "num_gpu=auto", "datasets:train:batch_size_per_gpu=64")
    assert (
        "total batch of 512 (8 x 64)" in plan.describe_devices()
        and "write batch_size" in plan.notes[0]
    )
    with pytest.raises(ValueError, match="64 cannot be divided among 3"):
        shipped_plan(data, "num_gpu=3")
    files = list((REPOSITORY / "options").rglob("train_*.yml"))
    assert files and all("\nnum_gpu: 1 " in file.read_text() for file in files)


def test_num_gpu_2_takes_two_of_eight_gpus(data, eight_gpus, monkeypatch):
    monkeypatch.setattr(base_model, "DataParallel", lambda network, gpus: gpus)
    plan = shipped_plan(data, "num_gpu=2")
    model = base_model.BaseModel(plan.for_basicsr())
    model.run_config = plan
    assert model.model_to_device(Mock()) == [0, 1]


@pytest.mark.parametrize(
    ("built", "visible", "cause"),
    [(False, None, "built without CUDA"), (True, "", "CUDA_VISIBLE_DEVICES is ''")]
    + [(True, None, "driver is too old")],
)
def test_a_gpu_that_cannot_be_used_is_explained(built, visible, cause, data, basicsr, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: name == "nvidia-smi")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("The driver is too old")))
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for command in ("check", "train"):
        text = basicsr(command, "-opt", train_file(data, steps=1, num_gpu="auto"))
        assert "Training on the CPU, with a total batch of 2." in text
        assert "has a GPU, but the run will use the CPU" in text and cause in text
    assert "GPU" not in basicsr("check", "-opt", train_file(data, num_gpu=0))


HOST = """
import os, torch
from lmlt_arch.engine.devices import arithmetic
b = torch.backends
def state():
    found = []
    if hasattr(b, "fp32_precision"):
        found = [b.fp32_precision, b.cudnn.conv.fp32_precision, b.cuda.matmul.fp32_precision]
    for older in (b.cudnn, b.cuda.matmul):
        try:
            found.append(older.allow_tf32)
        except RuntimeError:
            found.append(None)
    return found
exec(os.environ["SETTING"])
before = state()
with arithmetic(torch.device("cuda"), "float32"):
    assert "tf32" not in state()[1:3] if len(before) > 2 else not any(state())
assert state() == before
print("restored")
"""


@pytest.mark.parametrize(
    "setting",
    [
        "b.fp32_precision = 'tf32'",
        "b.cudnn.conv.fp32_precision = 'ieee'; b.cuda.matmul.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('high')",
        "b.cudnn.allow_tf32 = False",
    ],
)
def test_tf32_is_off_inside_and_the_hosts_setting_comes_back(setting):
    if "fp32_precision" in setting and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("This torch has only the older switches")
    with Forked("--version", prelude=HOST, SETTING=setting) as host:
        assert "restored" in host.finish() and host.returncode == 0, host.text


def test_tf32_stays_off_until_the_last_thread_is_done():
    first = without_tf32()
    thread = threading.Thread(target=first.__enter__)
    thread.start()
    thread.join()
    with without_tf32():
        first.__exit__(None, None, None)
        if hasattr(torch.backends.cudnn, "conv"):
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        else:
            assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    "network", [LMLT(8, 1), ESCANet(8, 1, esab=False)], ids=["LMLT", "ablation"]
)
def test_a_replica_of_data_parallel_keeps_the_fast_path(network, device, monkeypatch):
    model = load(checkpoint(network), device=device)
    images = torch.rand(2, 3, 9, 9, device=device)
    if device.type == "cpu":  # torch's own replication, less the copy to other GPUs
        copies = lambda tensors, *_, **__: [[tensor.detach().clone() for tensor in tensors]]  # noqa: E731
        monkeypatch.setitem(
            torch.nn.parallel.replicate.__globals__, "_broadcast_coalesced_reshape", copies
        )
    (replica,) = torch.nn.parallel.replicate(model, [0], detach=True)
    assert replica.describe() == model.describe() and gap(replica(images), model(images)) < 1e-5
    everywhere = torch.nn.DataParallel(model)
    assert gap(everywhere(images), model(images)) < 1e-5


class Operators(TorchDispatchMode):
    def __init__(self, word):
        super().__init__()
        self.word = word
        self.inputs = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if self.word in str(function):
            self.inputs.append(args[0])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("network", "backend"),
    [(LMLT(8, 1), Strips), (ESCANet(8, 1), Strips), (ESCANet(8, 1, sem=False), WholeImage)],
    ids=["LMLT", "ESCANet", "ablation"],
)
def test_bfloat16_rounds_no_pixel(network, backend, device):
    found = examine(scrambled(network).to(device))
    images = torch.rand(1, 3, 20, 20, device=device)
    with torch.autocast(device.type, torch.bfloat16), Operators("convolution") as seen:
        output = backend(found, "bfloat16").run(images)
    assert {x.dtype for x in seen.inputs if x.shape[1] == 3} == {torch.float32}
    assert seen.inputs[-1].dtype == output.dtype == torch.float32
    assert torch.bfloat16 in {x.dtype for x in seen.inputs}
    assert 0 < gap(output, network(images)) < 0.1


def test_more_windows_than_fused_attention_takes(device, monkeypatch):
    network = scrambled(LMLT(8, 1, scale=1))
    images = torch.rand(2, 3, 64, 64)
    monkeypatch.setattr(strips, "MAX_WINDOWS", 50)
    fused = Mock(wraps=F.scaled_dot_product_attention)
    monkeypatch.setattr(F, "scaled_dot_product_attention", fused)
    expected = answer_key(network, images)
    output = Strips(examine(network.to(device)), "float32").run(images.to(device))
    assert gap(output.cpu(), expected) < 1e-4
    assert max(len(call.args[0]) for call in fused.call_args_list) == strips.MAX_WINDOWS


class AppleGpu(TorchFunctionMode):
    """Every tensor claims to be on it until `cpu()`, and it pools with one fixed window."""

    on_cpu = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.device.__get__ and args[0] is not self.on_cpu:
            return torch.device("mps")
        if function is torch.Tensor.cpu:
            self.on_cpu = args[0].clone()
            return self.on_cpu
        if function is torch.Tensor.to and args[1] == torch.device("mps"):
            return args[0]
        if function.__name__.endswith("adaptive_max_pool2d") and args[0] is not self.on_cpu:
            sides = list(zip(args[0].shape[2:], args[1], strict=True))
            window = [side - (cells - 1) * (side // cells) for side, cells in sides]
            return F.max_pool2d(args[0], window, [side // cells for side, cells in sides])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("size", [(21, 30), (16, 30), (16, 32)])
def test_escanet_is_right_where_an_apple_gpu_pools_wrongly(size):
    network = scrambled(ESCANet(8, 1))
    images = torch.rand(1, 3, *size)
    expected = answer_key(network, images)
    pooled = F.adaptive_max_pool2d(images, (2, 4))
    with AppleGpu():
        assert torch.equal(F.adaptive_max_pool2d(images, (2, 4)), pooled) == (size == (16, 32))
        strips = torch.cat([*escanet_strips.run(network, images, 16)], dim=2)
        outputs = [network(images), strips, Plain(network)(images)]
    assert max(gap(output, expected) for output in outputs) < 1e-5


@pytest.mark.parametrize("fault", [None, "differs by", "no such operator"])
def test_auto_takes_an_apple_gpu_only_where_it_computes_as_the_cpu(fault, monkeypatch):
    """A second name of the CPU stands for it, and `to` spoils the network that is moved there."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(placing, "APPLE_GPU", "cpu:0")
    network = scrambled(LMLT(8, 1))
    moved = []

    def to(self, device):
        if device == "cpu:0":
            if fault == "no such operator":
                raise NotImplementedError(fault)
            self.to_img[0].bias.add_(0.001 * bool(fault))
            moved.append(self)
        return self

    monkeypatch.setattr(LMLT, "to", to)
    assert placing.placed(network, "cpu") is network and not moved
    if fault:
        with pytest.warns(UserWarning, match=f"Using the CPU.*{fault}"):
            assert placing.placed(network, "auto") is network
    else:
        assert placing.placed(network, "auto") is moved[0]


@only_on_linux("It names the loopback interface of Linux")
def test_gloo_stands_in_where_torch_has_no_nccl(eight_gpus, monkeypatch, capsys):
    variables = {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    for name, value in (variables | {"MASTER_PORT": str(free_port())}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    with job.joined(Request(Path(), launcher="pytorch"), Options.model_construct()):
        assert torch.distributed.get_backend() == "gloo"
    assert "no NCCL" in capsys.readouterr().err


def test_windows_is_told_which_compiler_would_do(monkeypatch):
    monkeypatch.setattr(native, "runnable", dict)
    model = fast(LMLT(8, 1))
    for platform, advice in {"win32": "MinGW", "linux": "a C++ compiler"}.items():
        with monkeypatch.context() as there:
            there.setattr("sys.platform", platform)
            assert advice in model.describe()
