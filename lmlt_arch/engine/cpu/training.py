"""Layers that compute the same gradients faster, for training on the CPU."""

from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from lmlt_arch.archs.escanet_arch import CEM
from lmlt_arch.archs.lmlt_arch import CCM, WINDOW, WindowAttention
from lmlt_arch.engine.cpu import native
from lmlt_arch.engine.cpu.packing import pack, taps_to_points
from lmlt_arch.engine.observers import is_hooked, operators_are_observed
from lmlt_arch.engine.replacements import Replacements
from lmlt_arch.families.layers import Array, Convolution


def _kernel_takes(*tensors: Tensor) -> bool:
    if torch.is_autocast_enabled("cpu") or operators_are_observed():
        return False
    plain = (type(t) in (Tensor, nn.Parameter) and t.dtype == torch.float32 for t in tensors)
    return all(plain) and tensors[0].is_cpu and tensors[0].numel() > 0 and bool(native.chosen())


def _is_plain(layer: nn.Module, side: int) -> bool:
    """Whether it is an ordinary convolution of that side, with a bias, that keeps the size."""
    if not isinstance(layer, nn.Conv2d) or layer.bias is None:
        return False
    found = (layer.weight.shape[2:], layer.padding, layer.stride, layer.dilation)
    wanted = ((side, side), (side // 2, side // 2), (1, 1), (1, 1))
    return found == wanted and (layer.groups, layer.padding_mode) == (1, "zeros")


def _packed(weight: Tensor, bias: Tensor) -> Array:
    return pack([Convolution(weight.detach().double().numpy(), bias.detach().numpy())])


def _packed_backwards(weight: Tensor) -> Array:
    """Packs the convolution that takes the output's gradient to the input's."""
    return _packed(weight.transpose(0, 1).flip(2, 3), weight.new_zeros(weight.shape[1]))


def _call(entry: str, shape: tuple[int, ...], **fields: Any) -> Tensor:
    """Calls the kernel, and returns its output of that `shape`."""
    kernel = cast(native.Kernel, native.chosen())
    output = torch.empty(shape, dtype=torch.float32)
    arrays = {k: v.detach().contiguous().numpy() for k, v in fields.items() if torch.is_tensor(v)}
    kernel.call(entry, **fields | arrays, output=output.numpy(), batch=shape[0])
    return output


def _convolve(x: Tensor, packed: Array, outputs: int) -> Tensor:
    n, _, h, w = x.shape
    fields = {"weights": packed, "input": x.permute(0, 2, 3, 1), "height": h, "width": w}
    return _call("convolve", (n, h, w, outputs), **fields).permute(0, 3, 1, 2)


def _weight_gradient(x: Tensor, packed: Array, gradient: Tensor) -> Tensor:
    n, inputs, h, w = x.shape
    outputs = gradient.shape[1]
    at_points = _call(
        "convolve_backward",
        (n, 36, inputs, outputs + -outputs % 32),
        weights=packed,
        input=x.permute(0, 2, 3, 1),
        gradient=gradient.permute(0, 2, 3, 1),
        height=h,
        width=w,
    ).sum(0)
    taps = at_points[..., :outputs].permute(2, 1, 0) @ x.new_tensor(taps_to_points())
    return taps.unflatten(2, (3, 3))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.packed = _packed(weight, bias)
        return _convolve(x, ctx.packed, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted
            grad_weight = conv2d_weight(x, weight.shape, gradient, padding=1)
            grad_x = F.conv_transpose2d(gradient, weight, padding=1)
            return grad_x, grad_weight, gradient.sum((0, 2, 3))
        grad_x = _convolve(gradient, _packed_backwards(weight), x.shape[1])
        return grad_x, _weight_gradient(x, ctx.packed, gradient), gradient.sum((0, 2, 3))


class _ConvolveFrozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forwards: Array, backwards: Array, outputs: int) -> Tensor:
        ctx.reverse = backwards, forwards, x.shape[1]
        return _convolve(x, forwards, outputs).detach()  # no view, so ReLU may work in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _ConvolveFrozen.apply(gradient, *ctx.reverse), None, None, None


class FrozenConv(nn.Module):
    """A convolution whose weights never change, so the kernel packs them only once."""

    weight: Tensor
    bias: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.stride = conv.stride
        self.padding = conv.padding
        self.is_plain = _is_plain(conv, 3)
        for name, values in conv.named_parameters():
            self.register_buffer(name, values.detach(), persistent=False)

    @cached_property
    def _both_ways(self) -> tuple[Array, Array]:
        return _packed(self.weight, self.bias), _packed_backwards(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_plain and _kernel_takes(x, self.weight):
            return _ConvolveFrozen.apply(x, *self._both_ways, len(self.weight))
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding)


class _Attend(torch.autograd.Function):
    """Attention that recomputes its softmax in the backward pass, which beats storing it."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor) -> Tensor:
        ctx.save_for_backward(qkv)
        c = qkv.shape[2] // 3
        return _call("attend", (*qkv.shape[:2], c), input=qkv, width=c)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (qkv,) = ctx.saved_tensors
        c = gradient.shape[2]
        if torch.is_grad_enabled():  # a second derivative is wanted
            q, k, v = qkv.chunk(3, dim=2)
            again = (q * c**-0.5 @ k.transpose(1, 2)).softmax(-1) @ v
            return torch.autograd.grad(again, qkv, gradient, create_graph=True)[0]
        return _call("attend_backward", qkv.shape, input=qkv, gradient=gradient, width=c)


# Each replacement looks at its settings on every call: the network may be edited after the swap.
class _WinogradConv(nn.Conv2d):
    REPLACES = nn.Conv2d

    def forward(self, input: Tensor) -> Tensor:
        if _is_plain(self, 3) and _kernel_takes(input, self.weight) and input.ndim == 4:
            return _Convolve.apply(input, self.weight, self.bias)
        return super().forward(input)


class _KernelAttention(WindowAttention):
    REPLACES = WindowAttention

    def attend(self, *qkv: Tensor) -> Tensor:
        simple = self.heads == 1 and self.position != "rpe" and not self.attn_drop
        sized = all(t.shape[1:] == (WINDOW**2, self.proj.in_features) for t in qkv)
        if simple and sized and _kernel_takes(qkv[0]):
            return _Attend.apply(torch.cat(qkv, dim=2))
        return super().attend(*qkv)


class _FoldedPath(nn.Sequential):
    """CEM's two 1x1 convolutions have nothing between them, so their product acts as one."""

    REPLACES = nn.Sequential

    def forward(self, input: Tensor) -> Tensor:
        if len(self) != 4 or not (_folds(self[1]) and _folds(self[2])):
            return super().forward(input)
        depthwise, expand, reduce, gelu = cast(list[nn.Conv2d], list(self))
        weight = reduce.weight.flatten(1) @ expand.weight.flatten(1)
        bias = F.linear(cast(Tensor, expand.bias), reduce.weight.flatten(1), reduce.bias)
        return gelu(F.conv2d(depthwise(input), weight[:, :, None, None], bias))


def _folds(layer: nn.Module) -> bool:
    untouched = type(layer) is nn.Conv2d and "forward" not in vars(layer) and not is_hooked(layer)
    return untouched and _is_plain(layer, 1)


def kernel_replacements(network: nn.Module) -> Replacements:
    """Returns a faster class for each layer that is still ours, in any network."""
    found: dict[nn.Module, type[nn.Module]] = {}
    for module in network.modules():
        inner = module._modules.get("ccm" if type(module) is CCM else "path_q")
        if type(module) is WindowAttention:
            found[module] = _KernelAttention
        elif type(module) is CEM and type(inner) is nn.Sequential:
            found[inner] = _FoldedPath
        elif type(module) is CCM and type(inner) is nn.Sequential:
            found |= {first: _WinogradConv for first in inner[:1] if type(first) is nn.Conv2d}
    on_cpu = all(weight.is_cpu for weight in network.parameters())  # on a GPU, no gain is measured
    return found if on_cpu else {}
