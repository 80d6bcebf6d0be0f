"""The network and its losses as one function, so that they compile as one graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lmlt_arch.models.criteria import Listed

Losses = dict[str, Tensor]
Network = Callable[[Tensor], Tensor]


class Criteria(NamedTuple):
    pixel: Any
    fft: Any
    perceptual: Any
    listed: tuple[Listed, ...]


def objective(
    network: Network,
    criteria: Criteria,
    lq: Tensor,
    gt: Tensor,
    taught: dict[str, Tensor],
    share: float,
    dtype: torch.dtype,
) -> Losses:
    """`taught` has each teacher's output. `share` is these patches' part of the batch."""
    return losses_of(autocast_output(network, lq, dtype), criteria, gt, taught, share)


def autocast_output(network: Network, images: Tensor, dtype: torch.dtype) -> Tensor:
    """Its output, as float32."""
    with torch.autocast(images.device.type, dtype, dtype != torch.float32):
        output = network(images)
    return output.float()


def losses_of(
    output: Tensor, criteria: Criteria, gt: Tensor, taught: dict[str, Tensor], share: float
) -> Losses:
    losses = {}
    for name, criterion in (("l_pix", criteria.pixel), ("l_freq", criteria.fft)):
        if criterion is not None:
            losses[name] = criterion(output, gt) * _weight(criterion, share)
    if criteria.perceptual is not None:
        terms = zip(("l_percep", "l_style"), criteria.perceptual(output, gt), strict=True)
        losses |= {name: loss * share for name, loss in terms if loss is not None}
    for each in criteria.listed:
        found = each.terms(output, taught[each.teacher] if each.teacher else gt)
        if any(name in losses for name in found):
            raise ValueError(f"{each.name} has a term of another loss's name. Set its `name`.")
        losses |= {name: loss * _weight(each.criterion, share) for name, loss in found.items()}
    return losses


def _weight(criterion: Any, share: float) -> float:
    return 1 if getattr(criterion, "reduction", "mean") == "sum" else share


class Compiled:
    """Called as `objective` is."""

    def __init__(self, cuda_graphs: bool) -> None:
        self.cuda_graphs = cuda_graphs
        self.graph = torch.compile(objective, mode="reduce-overhead" if cuda_graphs else None)

    def __call__(self, network: nn.Module, *rest: Any) -> Losses:
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        # Around DDP, the compiler would cut the graph before the losses and at each bucket.
        with torch._dynamo.config.patch(optimize_ddp=False):
            if not isinstance(network, DistributedDataParallel):
                return self.graph(network, *rest)
            bare = network.module
            network.module = _Inside(bare, self.graph)
            try:
                return network(rest)
            finally:
                network.module = bare


class _Inside(nn.Module):
    def __init__(self, network: nn.Module, graph: Callable[..., Losses]) -> None:
        super().__init__()
        self.network, self.graph = network, graph

    def forward(self, rest: tuple[Any, ...]) -> Losses:
        return self.graph(self.network, *rest)
