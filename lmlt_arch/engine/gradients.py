"""Compares the gradients of a faster training step with those of eager PyTorch."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lmlt_arch.engine.devices import in_eval_mode, without_tf32
from lmlt_arch.engine.replacements import Replacements, with_classes
from lmlt_arch.engine.structure import replaced_class

Gradients = Mapping[str, Tensor]

FLOOR = 0.01  # of the whole gradient's norm: a smaller tensor's error is relative to that
LAYER_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def gradient_error(found: Gradients, expected: Gradients) -> float:
    """Returns the largest relative error of any tensor, so that no small layer hides."""
    if found.keys() != expected.keys():
        return math.inf
    norms = {name: float(gradient.norm()) for name, gradient in expected.items()}
    floor = FLOOR * math.hypot(*norms.values()) or 1
    errors = [float((found[k] - expected[k]).norm()) / max(norms[k], floor) for k in expected]
    return math.inf if any(map(math.isnan, errors)) else max(errors, default=0)


def kernel_error(kernels: Replacements, dtype: torch.dtype) -> float:
    """Returns the largest error, in the output or a gradient, of any layer that has a kernel.

    Each gets random weights for this. Those of a new network are too small to show every fault,
    such as an edit to the attention in the arch file.
    """
    errors = []
    for layer in kernels:
        found = _layer_results(layer, dtype)
        with with_classes({layer: replaced_class(layer)}):
            expected = _layer_results(layer, torch.float32)
        for results in zip(found, expected, strict=True):
            errors.append(gradient_error(*results))
    return max(errors, default=0)


def _layer_results(layer: nn.Module, dtype: torch.dtype) -> tuple[Gradients, Gradients]:
    """Returns the layer's output and its gradients, for seeded weights and a seeded input."""
    device = next(layer.parameters()).device
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    first = next(m for m in layer.modules() if isinstance(m, nn.Conv2d | nn.Linear))
    channels = first.in_channels if isinstance(first, nn.Conv2d) else first.in_features
    x = random(1, 8, 16, channels).permute(0, 3, 1, 2).requires_grad_()
    weights = {
        name: (random(*p.shape) * (p[0].numel() ** -0.5 if p.ndim > 1 else 0.2)).requires_grad_()
        for name, p in layer.named_parameters()
    }
    inputs = weights | {"input": x}
    with in_eval_mode(layer), without_tf32():  # eval mode leaves out dropout
        with torch.autocast(device.type, dtype, dtype != torch.float32):
            output = functional_call(layer, weights, x).float()
        grad_output = random(*output.shape)
        found = torch.autograd.grad(output, [*inputs.values()], grad_output, materialize_grads=True)
    return {"output": output.detach()}, dict(zip(inputs, found, strict=True))
