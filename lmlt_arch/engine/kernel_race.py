"""Times the layers that have a training kernel against PyTorch's own, on a run's real inputs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from lmlt_arch.engine.replacements import Replacements, shallow_copy_with
from lmlt_arch.engine.structure import replaced_class
from lmlt_arch.engine.timing import race

RACE_SECONDS = 1.0


def race_kernels(
    network: nn.Module, kernels: Replacements, images: Tensor, dtype: torch.dtype, compiled: bool
) -> list[float]:
    """Returns the seconds of a forward and backward pass with the kernels, and then without.

    One layer of each input shape takes part, which for LMLT is the levels of one block. The
    compiler speeds up PyTorch's layers, so a compiled run compares them compiled.
    """
    inputs = _inputs_by_layer(network, kernels, images, dtype)
    with_kernels = nn.ModuleList(inputs)
    without = nn.ModuleList(
        shallow_copy_with(layer, {layer: replaced_class(layer)}) for layer in inputs
    )
    forward = torch.compile(_forward, dynamic=False) if compiled else _forward
    contenders = [
        partial(_both_ways, forward, layers, list(inputs.values()), dtype)
        for layers in (with_kernels, without)
    ]
    return race(contenders, RACE_SECONDS, images.device)


def _inputs_by_layer(
    network: nn.Module, kernels: Replacements, images: Tensor, dtype: torch.dtype
) -> dict[nn.Module, Tensor]:
    inputs: dict[nn.Module, Tensor] = {}

    def keep(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if all(kept.shape != arguments[0].shape for kept in inputs.values()):
            inputs[layer] = arguments[0]

    with ExitStack() as hooks:
        for layer in kernels:
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        with torch.no_grad(), torch.autocast(images.device.type, dtype, dtype != torch.float32):
            network(images)
    return {layer: x.detach().requires_grad_() for layer, x in inputs.items()}


def _forward(layers: nn.ModuleList, inputs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    with torch.autocast(inputs[0].device.type, dtype, dtype != torch.float32):
        return [layer(x) for layer, x in zip(layers, inputs, strict=True)]


def _both_ways(
    forward: Callable[..., list[Tensor]],
    layers: nn.ModuleList,
    inputs: list[Tensor],
    dtype: torch.dtype,
) -> None:
    outputs = forward(layers, inputs, dtype)
    weights = [weight for weight in layers.parameters() if weight.requires_grad]
    torch.autograd.grad(outputs, [*inputs, *weights], [output.detach() for output in outputs])
