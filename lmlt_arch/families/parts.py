"""The parts from which the families build their plain forms and their strips.

Every strip is computed from exactly the pixels that the whole image would give it: no seams.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import cast

import torch
from torch import Tensor, nn

Operator = Callable[[Tensor], Tensor]


def with_neighbours(
    layer: Operator, strips: Iterable[Tensor], scale: int = 1
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each strip with its part of the output of a layer that looks one row up and down.

    The caller may overwrite a strip once it has it.
    """
    stream = iter(strips)
    strip = next(stream)
    above = strip[:, :, :0]
    for below in chain(stream, [above]):
        framed = torch.cat([t.permute(0, 2, 3, 1) for t in (above, strip, below[:, :, :1])], dim=1)
        result = layer(framed.permute(0, 3, 1, 2))
        result = result.narrow(2, above.shape[2] * scale, strip.shape[2] * scale)
        above = strip[:, :, -1:].clone()
        yield strip, result
        strip = below


def shallow(first: Operator, images: Tensor, rows: int) -> Iterator[Tensor]:
    return (
        out
        for _, out in with_neighbours(_without_autocast(first, images), images.split(rows, dim=2))
    )


def output_strips(
    last: Operator, strips: Iterable[Tensor], images: Tensor, scale: int
) -> Iterator[Tensor]:
    return (out for _, out in with_neighbours(_without_autocast(last, images), strips, scale))


def _without_autocast(layer: Operator, images: Tensor) -> Operator:
    """Keeps a layer out of autocast, since half precision has too few digits for pixels."""
    return torch.autocast(images.device.type, enabled=False)(layer)


def norm(layer: nn.Module, x: Tensor) -> Tensor:
    """The norm of the plain networks, built from its steps as the authors build it."""
    affine = cast(nn.LayerNorm, layer)
    centred = x - x.mean(1, keepdim=True)
    x = centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()
    return affine.weight[:, None, None] * x + affine.bias[:, None, None]


def shallow_copy(
    module: nn.Module,
    kind: type[nn.Module] | None = None,
    children: Mapping[str, nn.Module | None] | None = None,
) -> nn.Module:
    """Copies a module but not its weights. The copy may get another class and other children."""
    # `copy.copy` would leave a note on the class, which the fast path takes for an edit.
    copy = object.__new__(kind or type(module))
    vars(copy).update(vars(module), _modules={**module._modules, **(children or {})})
    return copy
