"""Wraps the kernels as torch operators, for autograd, `torch.compile` and CUDA graphs."""

from typing import Any

import torch
from torch import Tensor

from lmlt_arch.archs.lmlt_arch import WINDOW
from lmlt_arch.engine.gpu import attention_kernels as kernels


def _settings(channels: int) -> dict[str, int]:
    return {"C": channels, "P": 16 if channels <= 16 else 32, "num_warps": 4, "num_stages": 1}


def _channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(x.shape, dtype=dtype, device=x.device, memory_format=torch.channels_last)


def _by_name(weights: list[Tensor]) -> dict[str, Tensor]:
    names = ("qkv_weight", "qkv_bias", "lepe_weight", "lepe_bias", "proj_weight", "proj_bias")
    return {name: weight.contiguous() for name, weight in zip(names, weights, strict=False)}


def _windows(x: Tensor) -> tuple[int, int, int]:
    """Returns the number of images, and of windows down and across each."""
    return len(x), x.shape[2] // WINDOW, x.shape[3] // WINDOW


@torch.library.custom_op("lmlt_arch::window_attention", mutates_args=())
def window_attention(x: Tensor, weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    """`weights` are the float32 weight and bias of qkv, of LePE and of the projection."""
    output = _channels_last(x, dtype)
    images, down, across = _windows(x)
    with torch.cuda.device_of(x):  # Triton launches on the current GPU
        kernels.forward[(images * down * across,)](
            input=x,
            input_strides=x.stride(),
            output=output,
            output_strides=output.stride(),
            **_by_name(weights),
            down=down,
            across=across,
            **_settings(x.shape[1]),
        )
    return output


@torch.library.custom_op("lmlt_arch::window_attention_backward", mutates_args=())
def _gradients(x: Tensor, weights: list[Tensor], gradient: Tensor) -> tuple[Tensor, Tensor]:
    grad_x = _channels_last(x, x.dtype)
    images, down, across = _windows(x)
    shares = weights[0].new_empty(images * down * across, sum(w.numel() for w in weights))
    with torch.cuda.device_of(x):
        kernels.backward[(len(shares),)](
            input=x,
            input_strides=x.stride(),
            gradient=gradient,
            gradient_strides=gradient.stride(),
            grad_input=grad_x,
            grad_input_strides=grad_x.stride(),
            grad_weights=shares,
            **_by_name(weights[:-1]),  # no gradient depends on the last bias
            down=down,
            across=across,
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
