"""ESCANet's coarse grid in a form that torch's ONNX exporter can trace."""

import torch
from torch import Tensor

from lmlt_arch.archs.escanet_arch import POOLING, CoarseGrid


class IndexedGrid(CoarseGrid):
    """Spells out PyTorch's index rules. ONNX has no adaptive pooling, and resizes differently."""

    def pool(self, x: Tensor) -> Tensor:
        for axis in (2, 3):
            size = x.shape[axis]
            index = torch.arange(torch.sym_max(size // POOLING, 1))
            count = index.max() + 1
            first = torch.div(index * size, count, rounding_mode="trunc")
            last = torch.div((index + 1) * size - 1, count, rounding_mode="trunc")
            # No window is longer than 15, and repeating its last pixel leaves its maximum alone.
            windows = torch.minimum(first[:, None] + torch.arange(2 * POOLING - 1), last[:, None])
            x = (
                x.index_select(axis, windows.flatten())
                .unflatten(axis, windows.shape)
                .amax(axis + 1)
            )
        return x

    def resize(self, coarse: Tensor, like: Tensor) -> Tensor:
        for axis in (2, 3):
            index = torch.arange(like.shape[axis]).float()  # float32, as in PyTorch
            count = torch.arange(coarse.shape[axis]).max() + 1
            source = (index * (count.float() / (index.max() + 1))).long()
            coarse = coarse.index_select(axis, torch.minimum(source, count - 1))
        return coarse
