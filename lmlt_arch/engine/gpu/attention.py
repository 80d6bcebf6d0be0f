"""The module that puts the attention kernel into a network that is being trained."""

import torch
from torch import Tensor, nn

from lmlt_arch.archs.lmlt_arch import WINDOW, WindowAttention
from lmlt_arch.engine.observers import is_hooked
from lmlt_arch.engine.structure import replaced_class

MAX_CHANNELS = 32  # of a level: a wider tile would not fit the registers


def fits(level: nn.Module) -> bool:
    return (
        isinstance(level, WindowAttention)
        and replaced_class(level) is WindowAttention  # a subclass may compute something else
        and "attend" not in vars(level)
        and (level.heads, level.position) == (1, "lepe")
        and not (level.training and level.attn_drop)
        and (type(level.qkv), type(level.get_v), type(level.proj))
        == (nn.Linear, nn.Conv2d, nn.Linear)
        and level.proj.in_features <= MAX_CHANNELS
    )


class TritonAttention(WindowAttention):
    """Checks its layers on every call, since the network may be edited after the swap."""

    REPLACES = WindowAttention

    def forward(self, x: Tensor) -> Tensor:
        weights = self._weights(x.shape[1])
        if weights is None or x.shape[2] % WINDOW or x.shape[3] % WINDOW or x.numel() == 0:
            return super().forward(x)
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        if x.is_cpu and dtype == torch.bfloat16:  # Triton's interpreter gets it wrong
            return super().forward(x)
        return self.drop(torch.ops.lmlt_arch.window_attention(x, weights, dtype))

    def _weights(self, c: int) -> list[Tensor] | None:
        if not fits(self):
            return None
        layers = (self.qkv, self.get_v, self.proj)
        lepe = self.get_v
        weights = [t for layer in layers for t in (layer.weight, layer.bias) if t is not None]
        shapes = [(3 * c, c), (3 * c,), (c, 1, 3, 3), (c,), (c, c), (c,)]
        plain = (
            [tuple(weight.shape) for weight in weights] == shapes
            and all(weight.dtype == torch.float32 for weight in weights)
            and (lepe.padding, lepe.stride, lepe.dilation) == ((1, 1),) * 3
            and lepe.padding_mode == "zeros"
            and not any(is_hooked(layer) for layer in layers)
        )
        return weights if plain else None
