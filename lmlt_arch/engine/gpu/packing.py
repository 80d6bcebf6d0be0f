"""Packs the live weights of a network's blocks for the Triton kernels, in a few launches.

The packing is part of every call, and so of its CUDA graph: it can never be out of date.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Layer = tuple[Tensor, Tensor]  # a weight and a bias
Reader = Callable[[str], Layer]  # from the path of a layer in a block
Layout = Callable[[Reader], dict[str, Layer]]
Packed = dict[str, tuple[Tensor | tuple[Tensor, ...], Tensor]]
Parts = tuple[int, torch.dtype]  # how many an operand has, and their type. See tiles.py


def operand_parts(dtype: torch.dtype) -> Parts:
    """Returns the form of the blocks' operands in this precision."""
    return (2, torch.float16) if dtype == torch.float32 else (1, dtype)


def pixel_parts(dtype: torch.dtype) -> Parts:
    """Returns the form of operands that grow with the input, and need all the digits of a pixel."""
    return (2, torch.float16) if dtype == torch.float16 else (1, torch.float32)


def padded(layer: Layer, *shape: int) -> Layer:
    """Adds zeros up to `shape`, which is the weight's. The bias grows with its first axis."""
    weight, bias = layer
    missing = [wanted - size for wanted, size in zip(shape, weight.shape, strict=True)]
    padding = [side for count in reversed(missing) for side in (0, count)]
    return F.pad(weight, padding), F.pad(bias, (0, missing[0]))


class Packer:
    """`layout` pads, slices and permutes the layers of one block, and may do no arithmetic.

    It runs once, on tensors that hold the position of each value, with zero for padding. Its
    result then tells a single gather where everything goes. Matrices become operands of these
    `parts`, and one-dimensional tensors stay float32.
    """

    def __init__(self, blocks: Sequence[nn.Module], layout: Layout, parts: Parts) -> None:
        names: list[tuple[str, str]] = []
        count = 1

        def positions(path: str, name: str) -> Tensor:
            nonlocal count
            parameter = getattr(blocks[0].get_submodule(path), name)
            names.append((path, name))
            count += parameter.numel()
            numbers = torch.arange(count - parameter.numel(), count, device="cpu")
            return numbers.int().view(parameter.shape)

        layers = layout(lambda path: (positions(path, "weight"), positions(path, "bias")))
        by_block = [[getattr(b.get_submodule(p), name) for p, name in names] for b in blocks]
        zero = by_block[0][0].new_zeros(1)
        self.parameters = [tensor for parameters in by_block for tensor in (zero, *parameters)]
        self.blocks = len(blocks)
        self.parts, self.dtype = parts
        self.is_matrix = {name: weight.ndim > 1 for name, (weight, _) in layers.items()}

        tensors = [tensor for layer in layers.values() for tensor in layer]
        groups = [t for t in tensors if t.ndim > 1], [t for t in tensors if t.ndim == 1]
        self.sizes = [[tensor.numel() for tensor in group] for group in groups]
        self.indices = [torch.cat([t.flatten() for t in group]).to(zero.device) for group in groups]

    def __call__(self) -> list[Packed]:
        """Returns the layers of each block, as flat tensors."""
        values = torch.cat([tensor.flatten() for tensor in self.parameters]).view(self.blocks, -1)
        if self.parts == 1:
            parts = [values.to(self.dtype).index_select(1, self.indices[0])]
        else:
            exact = values.index_select(1, self.indices[0])
            parts = [exact.to(self.dtype)]
            parts.append(torch.sub(exact, parts[0], out=torch.empty_like(parts[0])))
        vectors = values.index_select(1, self.indices[1])
        return [self._layers(*rows) for rows in zip(vectors, *parts, strict=True)]

    def _layers(self, vector_row: Tensor, *part_rows: Tensor) -> Packed:
        matrices = zip(*(row.split(self.sizes[0]) for row in part_rows), strict=True)
        vectors = iter(vector_row.split(self.sizes[1]))
        return {
            name: (next(matrices) if is_matrix else next(vectors), next(vectors))
            for name, is_matrix in self.is_matrix.items()
        }
