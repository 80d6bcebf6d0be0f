"""Makes a network train faster, with our kernels and with the compiler."""

import importlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lmlt_arch.common.errors import UserError
from lmlt_arch.engine.cpu.training import kernel_replacements
from lmlt_arch.engine.devices import device_of
from lmlt_arch.engine.gpu.attention import MAX_CHANNELS, TritonAttention, fits
from lmlt_arch.engine.gpu.support import unsupported_reason
from lmlt_arch.engine.replacements import Replacements, float32_ends, set_classes
from lmlt_arch.families import family_of

MAX_GRAPHS = 64  # past its default of 8, torch would leave later stages uncompiled


def why_not_triton(network: nn.Module, device: torch.device) -> str | None:
    if not any(map(fits, network.modules())):
        return (
            f"it serves LMLT's attention with one head of at most {MAX_CHANNELS} channels, "
            "LePE and no attn_drop_rate"
        )
    return unsupported_reason(device)


def kernels_for(
    network: nn.Module, device: torch.device, precision: str, compiled: bool
) -> list[str]:
    """Lists the values of `train.kernel` that make a difference for this network."""
    if device.type == "cuda":
        return ["torch"] if why_not_triton(network, device) else ["torch", "triton"]
    differs = precision == "float32" and not compiled and kernel_replacements(network)
    return ["torch", "auto"] if differs else ["torch"]


def ready_for_training(network: nn.Module, precision: str, kernel: str) -> Replacements:
    """Swaps in kernels and float32 layers, and returns the layers that got a kernel."""
    device = device_of(network)
    kernels: Replacements = {}
    if kernel == "triton" or (kernel == "auto" and device.type == "cuda"):
        reason = why_not_triton(network, device)
        if reason is None:
            importlib.import_module("lmlt_arch.engine.gpu.operators")  # registers them with torch
            kernels = dict.fromkeys(filter(fits, network.modules()), TritonAttention)
        elif kernel == "triton":
            raise UserError(f"train.kernel: triton cannot be used, since {reason}.")
    elif (kernel, precision) == ("auto", "float32"):
        kernels = kernel_replacements(network)
    set_classes(kernels)
    family = family_of(network)
    if family and precision != "float32":
        set_classes(float32_ends(family, network))
    return kernels


def batch_norms(network: nn.Module) -> list[nn.Module]:
    """Lists the layers that mix the patches of a batch."""
    base = nn.BatchNorm2d.__bases__  # every kind of batch norm derives from this private class
    return [module for module in network.modules() if isinstance(module, base)]


class CompiledLosses:
    """Compiles `function(network, ...)` as one graph, also if the network is wrapped in DDP."""

    def __init__(self, function: Callable[..., Any], cuda_graphs: bool) -> None:
        self.function = function
        self.cuda_graphs = cuda_graphs

    @cached_property
    def graph(self) -> Callable[..., Any]:
        """It is made in the first call, which the dry run guards: `torch.compile` may raise."""
        mode = "reduce-overhead" if self.cuda_graphs else None
        return torch.compile(self.function, mode=mode, dynamic=False)  # a graph for each shape

    def __call__(self, network: nn.Module, *arguments: Any) -> Any:
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        # Around DDP, the compiler would cut the graph before the losses and at each bucket.
        with torch._dynamo.config.patch(optimize_ddp=False, cache_size_limit=MAX_GRAPHS):
            if not isinstance(network, DistributedDataParallel):
                return self.graph(network, *arguments)
            bare = network.module
            network.module = _InsideDDP(bare, partial(self.graph, bare, *arguments))
            try:
                return network(None)
            finally:
                network.module = bare


class _InsideDDP(nn.Module):
    def __init__(self, network: nn.Module, call: Callable[[], Any]) -> None:
        super().__init__()
        self.network = network
        self.call = call

    def forward(self, _: None) -> Any:
        return self.call()
