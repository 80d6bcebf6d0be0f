"""Lays out ESCANet's weights and buffers for `escanet_kernels.py`, and launches the kernels."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from triton import cdiv, next_power_of_2

from lmlt_arch.archs.escanet_arch import POOLING, SEM, ESCANet
from lmlt_arch.engine.gpu import escanet_kernels as kernels
from lmlt_arch.engine.gpu.packing import Layer, Packer, Reader, operand_parts, padded

_PIXELS = 64  # of a tile
_PATHS = {
    "sem_norm": "se_block.0",
    "ccm": "se_block.1.ccm",
    "inner_norm": "se_block.1.layernorm",
    "last_pointwise": "se_block.1.last_pointwise",
    "cem_norm": "ce_block.0",
    "proj": "ce_block.1.proj",
    "proj_out": "ce_block.1.proj_out",
}


class Fused:
    """Gives the output as one strip, since SEM takes means over the whole image."""

    def __init__(self, network: ESCANet, dtype: torch.dtype) -> None:
        blocks: list[nn.Module] = list(network.unimix)
        self.head = network.head
        self.tail = network.tail
        self.dtype = dtype
        self.sems = [cast(SEM, block.get_submodule("se_block.1")) for block in blocks]
        self.dim = len(network.head.weight)
        hidden = cast(nn.Conv2d, blocks[0].get_submodule("ce_block.1.path_q.1")).out_channels
        self.hidden = max(next_power_of_2(hidden), 16)
        self.pack = Packer(blocks, self._layout, operand_parts(dtype))

    def _layout(self, read: Reader) -> dict[str, Layer]:
        half = self.dim // 2
        weight, bias = read("ce_block.1.path_q.0")
        return {name: read(path) for name, path in _PATHS.items()} | {
            "depthwise": (weight.flatten(1).T.flatten(), bias),
            "expand": padded(read("ce_block.1.path_q.1"), self.hidden, half, 1, 1),
            "reduce": padded(read("ce_block.1.path_q.2"), half, self.hidden, 1, 1),
        }

    def __call__(self, images: Tensor) -> Iterator[Tensor]:
        images = images.contiguous(memory_format=torch.channels_last)
        deep = self._blocks(_channels_innermost(self.head(images))).permute(0, 3, 1, 2)
        # Computing the shallow features twice costs less than keeping them.
        yield self.tail(deep.add_(self.head(images))).contiguous()

    def _blocks(self, stream: Tensor) -> Tensor:
        blocks = self.pack()
        n, h, w, dim = stream.shape
        rows = max(h // POOLING, 1)
        columns = max(w // POOLING, 1)
        ys, y_shares = _nearest(rows, h, stream)
        xs, x_shares = _nearest(columns, w, stream)
        nearest = ys[:, None] * columns + xs
        shares = (y_shares[:, None] * x_shares)[:, :, None]
        mixed, projected = (torch.empty_like(stream, dtype=self.dtype) for _ in range(2))
        maxima, sums = (stream.new_empty(n, rows, columns, dim // 2) for _ in range(2))

        tiles = (n * cdiv(h * w, _PIXELS),)
        sizes = {"DIM": dim, "PIXELS": _PIXELS}
        kernels.enter[tiles](
            stream,
            mixed=mixed,
            norm=blocks[0]["sem_norm"],
            ccm=blocks[0]["ccm"],
            height=h,
            width=w,
            **sizes,
        )
        # After the last block nothing reads `mixed`, so any weights will do.
        for sem, block, following in zip(self.sems, blocks, [*blocks[1:], blocks[0]], strict=True):
            kernels.pool[(n * rows * columns,)](
                mixed,
                maxima=maxima,
                sums=sums,
                height=h,
                width=w,
                rows=rows,
                columns=columns,
                DIM=dim,
            )
            context = _channels_innermost(sem.pointwise(sem.depthwise(maxima.permute(0, 3, 1, 2))))
            context_mean = (context * shares).sum((1, 2))
            fine_mean = sums.sum((1, 2)) / (h * w)
            kernels.sem[tiles](
                stream,
                mixed=mixed,
                projected=projected,
                context=context,
                nearest=nearest,
                context_mean=context_mean,
                fine_mean=fine_mean,
                gates=sem.eca_layer(fine_mean).contiguous(),
                inner_norm=block["inner_norm"],
                last_pointwise=block["last_pointwise"],
                cem_norm=block["cem_norm"],
                proj=block["proj"],
                height=h,
                width=w,
                rows=rows,
                columns=columns,
                **sizes,
            )
            kernels.cem[tiles](
                stream,
                projected=projected,
                mixed=mixed,
                depthwise=block["depthwise"],
                expand=block["expand"],
                reduce=block["reduce"],
                proj_out=block["proj_out"],
                next_norm=following["sem_norm"],
                next_ccm=following["ccm"],
                height=h,
                width=w,
                **sizes,
                HIDDEN=self.hidden,
            )
        return stream


def _channels_innermost(features: Tensor) -> Tensor:
    return features.permute(0, 2, 3, 1).contiguous()


def _nearest(points: int, size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """For one axis, returns the point that each pixel is resized from, and each one's share."""
    numbers = torch.arange(points, dtype=torch.float32, device=like.device)
    chosen = F.interpolate(numbers[None, None, None], (1, size)).flatten()
    edges = torch.searchsorted(chosen, numbers, right=True) - torch.searchsorted(chosen, numbers)
    return chosen.int(), edges / size
