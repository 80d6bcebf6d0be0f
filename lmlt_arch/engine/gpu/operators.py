"""Wraps the kernels as torch operators, for autograd, `torch.compile` and CUDA graphs."""

import math
from typing import Any

import torch
from torch import Tensor

from lmlt_arch.archs.lmlt_arch import WINDOW
from lmlt_arch.engine.gpu import attention_kernels as kernels


def _settings(channels: int) -> dict[str, int]:
    return {"C": channels, "P": 16 if channels <= 16 else 32, "num_warps": 4, "num_stages": 1}


def _channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(x.shape, dtype=dtype, device=x.device, memory_format=torch.channels_last)


def _windows(x: Tensor) -> tuple[int, int, int]:
    """Returns the number of images, and of windows down and across each."""
    return len(x), x.shape[2] // WINDOW, x.shape[3] // WINDOW


@torch.library.custom_op("lmlt_arch::window_attention", mutates_args=())
def window_attention(x: Tensor, weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    """`weights` are the float32 weight and bias of qkv, of LePE and of the projection."""
    output, windows = _channels_last(x, dtype), _windows(x)
    with torch.cuda.device_of(x):  # Triton launches on the current GPU
        kernels.forward[(math.prod(windows),)](
            *(x, x.stride(), output, output.stride()),
            *(weight.contiguous() for weight in weights),
            *windows[1:],
            **_settings(x.shape[1]),
        )
    return output


@torch.library.custom_op("lmlt_arch::window_attention_backward", mutates_args=())
def _gradients(x: Tensor, weights: list[Tensor], gradient: Tensor) -> tuple[Tensor, Tensor]:
    grad_x, windows = _channels_last(x, x.dtype), _windows(x)
    shares = weights[0].new_empty(math.prod(windows), sum(w.numel() for w in weights))
    with torch.cuda.device_of(x):
        kernels.backward[(len(shares),)](
            *(x, x.stride(), gradient, gradient.stride(), grad_x, grad_x.stride(), shares),
            *(weight.contiguous() for weight in weights[:-1]),
            *windows[1:],
            **_settings(x.shape[1]),
        )
    return grad_x, shares.sum(0)


@window_attention.register_fake
def _(x: Tensor, weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    return _channels_last(x, dtype)


@_gradients.register_fake
def _(x: Tensor, weights: list[Tensor], gradient: Tensor) -> tuple[Tensor, Tensor]:
    return _channels_last(x, x.dtype), weights[0].new_empty(sum(w.numel() for w in weights))


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], *inputs[1])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, list[Tensor], None]:
    x, *weights = ctx.saved_tensors
    grad_x, packed = _gradients(x, weights, gradient)
    parts = packed.split([weight.numel() for weight in weights])
    return grad_x, [part.view(w.shape) for part, w in zip(parts, weights, strict=True)], None


window_attention.register_autograd(_backward, setup_context=_keep_inputs)
