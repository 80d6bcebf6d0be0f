"""The tuned path: the fused kernel where it applies, and PyTorch in strips elsewhere."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.archs.escanet_arch import ESCANet
from lmlt_arch.archs.lmlt_arch import LMLT, WindowAttention
from lmlt_arch.common.errors import UserError, first_line, nearest
from lmlt_arch.engine import strips
from lmlt_arch.engine.cpu import native

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Tuned(nn.Module):
    """Takes the tuned path for inference, and the network's own for gradients and tracing."""

    precision: str
    scale: int

    def forward(self, x: Tensor) -> Tensor:
        traced = torch.jit.is_tracing() or torch.compiler.is_compiling()
        learning = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.parameters()))
        if traced or learning or self.training:
            return super().forward(x)
        if x.ndim != 4 or x.shape[1] != 3 or x.numel() == 0:
            raise UserError(f"Expected images of shape (N, 3, H, W), not {tuple(x.shape)}.")
        weight = next(self.parameters())
        if (x.dtype, x.device) != (weight.dtype, weight.device):
            raise UserError(
                f"The images are {x.dtype} on {x.device}, "
                f"but the network is {weight.dtype} on {weight.device}."
            )
        if kernel := self._kernel():
            return kernel.run(self, x, self.precision == "bfloat16")
        with torch.no_grad(), arithmetic(x.device, self.precision):
            return strips.run(self, x)

    def _kernel(self) -> native.Kernel | None:
        weight = next(self.parameters())
        fits = weight.is_cpu and weight.dtype == torch.float32 and native.covers(self)
        return native.chosen() if fits else None

    def describe(self) -> str:
        """Which path is in use, for the log."""
        device, kernel = next(self.parameters()).device, self._kernel()
        reduces = (
            kernel.has_bfloat16 and self.precision == "bfloat16"
            if kernel
            else device.type == "cuda"
        )
        precision = self.precision
        if precision != "float32" and not reduces:
            precision = f"float32 ({precision} is not available on this path)"
        if kernel:
            return f"the fused CPU kernel ({kernel.build}), in {precision}"
        unbuilt = device.type == "cpu" and not native.runnable()
        note = "; install with a C++ compiler for the faster fused kernel" if unbuilt else ""
        return f"the PyTorch path on {device}, in {precision}{note}"


class TunedLMLT(Tuned, LMLT):
    pass


class TunedESCANet(Tuned, ESCANet):
    pass


class FusedAttention(WindowAttention):
    def attend(self, *qkv: Tensor) -> Tensor:
        if self.training or self.position == "rpe" or torch.is_grad_enabled():
            return super().attend(*qkv)
        d = self.proj.in_features // self.heads
        heads = [t.unflatten(2, (self.heads, d)).transpose(1, 2) for t in qkv]
        if qkv[0].is_cuda:  # its fused kernels want heads of a multiple of 8; zeros change nothing
            heads = [F.pad(t, (0, -d % 8)) for t in heads]
        q, k, v = heads
        out = F.scaled_dot_product_attention(q, k, v, scale=d**-0.5)
        return out[..., :d].transpose(1, 2).flatten(2)


_TUNED: dict[type, type] = {LMLT: TunedLMLT, ESCANet: TunedESCANet, WindowAttention: FusedAttention}


def tunable(network: nn.Module) -> bool:
    """Subclasses are not: they may compute something else."""
    return type(network) in (LMLT, ESCANet)


def tune(network: nn.Module, precision: str = "float32") -> Tuned:
    """A twin on the tuned path. It shares the network's parameters, so it follows training."""
    if precision not in PRECISIONS:
        raise UserError(f"There is no precision {precision}. {nearest(precision, PRECISIONS)}")
    twin: Any = copy.deepcopy(network, {id(p): p for p in network.parameters()})
    for module in twin.modules():
        module.__class__ = _TUNED.get(type(module), type(module))
    twin.precision = precision
    return twin.eval()


@contextmanager
def arithmetic(device: torch.device, precision: str) -> Iterator[None]:
    """On CUDA: half precision where asked for, and otherwise true float32, not TF32."""
    if device.type != "cuda":
        yield
        return
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with torch.autocast("cuda", PRECISIONS[precision], enabled=precision != "float32"):
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def pick_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {name} cannot be used: {first_line(error)}") from None
