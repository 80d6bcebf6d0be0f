"""The values from which a family writes its ONNX graph, in code that reads like PyTorch.

They only record operators, so this needs no `onnx`. Each operator is of opset 17, and is in the
lists of TensorRT and of onnxruntime-web's WebGPU back end.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """The result of one operator. A number, list or tensor among its inputs is a constant."""

    operator: str
    dtype: torch.dtype
    inputs: tuple[Value | Tensor, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1  # how many results the operator has
    output: int = 0  # which of them this is

    def apply(self, operator: str, *others: Any, **attributes: Any) -> Value:
        """Applies an ONNX operator. Constants take this value's type, unless they are indices."""
        inputs = (self, *(_operand(other, self.dtype) for other in others))
        return Value(operator, self.dtype, inputs, attributes)

    def __add__(self, other: Any) -> Value:
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> Value:
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> Value:
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> Value:
        """Integers are rounded towards zero."""
        return self.apply("Div", other)

    def __matmul__(self, other: Any) -> Value:
        return self.apply("MatMul", other)

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else Value("Cast", dtype, (self,), {"to": dtype})

    def size(self, axis: int) -> Value:
        return Value("Shape", torch.int64, (self,)).gather(0, torch.tensor(axis))

    def reshape(self, *shape: int) -> Value:
        """A 0 keeps the size of that axis."""
        return self.apply("Reshape", torch.tensor(shape))

    def permute(self, *axes: int) -> Value:
        return self.apply("Transpose", perm=axes)

    def channels_last(self) -> Value:
        return self.permute(0, 2, 3, 1)

    def channels_first(self) -> Value:
        return self.permute(0, 3, 1, 2)

    def split(self, count: int, width: int) -> list[Value]:
        """Splits the last axis into equal parts. WebGPU fails unless it is told their width."""
        split = self.apply("Split", [width] * count, axis=-1)
        return [replace(split, outputs=count, output=index) for index in range(count)]

    def gather(self, axis: int, index: Value | Tensor) -> Value:
        return self.apply("Gather", index, axis=axis)

    def max_pool(self, *kernel: int) -> Value:
        return self.apply("MaxPool", kernel_shape=kernel, strides=kernel, pads=(0, 0, 0, 0))

    def pixel_shuffle(self, scale: int) -> Value:
        return self.apply("DepthToSpace", blocksize=scale, mode="CRD")

    def gelu(self) -> Value:
        """Runtimes recognise these five operators, in this order, and fuse them."""
        return self * ((self / math.sqrt(2)).apply("Erf") + 1.0) * 0.5

    def conv(self, layer: Any) -> Value:
        """Applies a Conv2d to (N, C, H, W)."""
        return self.convolve(layer.weight, layer.bias, layer.groups)

    def convolve(self, weight: Tensor, bias: Tensor | None = None, groups: int = 1) -> Value:
        """Pads with zeros, to keep the size. WebGPU fails unless the defaults are spelled out."""
        kernel = tuple(weight.shape[2:])
        pads = tuple(side // 2 for side in kernel * 2)
        shape = {"kernel_shape": kernel, "pads": pads, "strides": (1, 1), "dilations": (1, 1)}
        weights = [weight] if bias is None else [weight, bias]
        return self.apply("Conv", *weights, group=groups, **shape)

    def linear(self, weight: Tensor, bias: Any) -> Value:
        """Applies the weights of a linear layer, or of a 1x1 convolution, to the last axis."""
        return self @ weight.flatten(1).T + bias

    def norm(self, layer: nn.LayerNorm) -> Value:
        """Normalizes the last axis."""
        return self.apply("LayerNormalization", layer.weight, layer.bias, epsilon=layer.eps)

    def maximum(self, other: Any) -> Value:
        """WebGPU's list has no Max or Min, and TensorRT's Clip takes no integers."""
        inputs = (self.apply("Less", other), _operand(other, self.dtype), self)
        return Value("Where", self.dtype, inputs)

    def minimum(self, other: Any) -> Value:
        inputs = (self.apply("Less", other), self, _operand(other, self.dtype))
        return Value("Where", self.dtype, inputs)


def arange(stop: Value, step: Value | int = 1) -> Value:
    return Value("Range", stop.dtype, (torch.tensor(0), stop, _operand(step, stop.dtype)))


def concatenate(parts: list[Value]) -> Value:
    """Joins them along the last axis."""
    return parts[0].apply("Concat", *parts[1:], axis=-1) if parts[1:] else parts[0]


def _operand(given: Any, dtype: torch.dtype) -> Value | Tensor:
    if isinstance(given, Value):
        return given
    constant = torch.as_tensor(given).detach()
    return constant.to(dtype) if constant.is_floating_point() else constant
