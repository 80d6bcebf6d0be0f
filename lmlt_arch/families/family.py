"""All that the rest of the package needs to know of a network."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lmlt_arch.families.layers import Layer
from lmlt_arch.families.onnx_graph import Value
from lmlt_arch.families.sizes import StateDict, stored_switches

Replacements = Mapping[type[nn.Module], type[nn.Module]]
N = TypeVar("N", bound=nn.Module)


class NoVariant(NamedTuple):
    pass


@dataclass(frozen=True)
class Packing(Generic[N]):
    """How the fused CPU kernel runs a family."""

    entry: str  # in kernel.cpp
    covers: Callable[[N], bool]
    layers: Callable[[N], Iterable[Layer]]  # as the entry reads them: first, last, and the rest


@dataclass(frozen=True)
class Striping(Generic[N]):
    """How a family runs in horizontal strips."""

    covers: Callable[[N], bool]
    # The output's strips, from the top. The last argument is the rows that a strip aims at.
    run: Callable[[N, Tensor, int], Iterator[Tensor]]


@dataclass(frozen=True, eq=False)
class Family(Generic[N]):
    """Describes one network, which takes `upscaling_factor` and keeps it as `scale`."""

    network: type[N]
    recognises: Callable[[StateDict], bool]
    read_sizes: Callable[[StateDict], dict[str, Any]]  # as arguments of `network`
    variant: type[Any] = NoVariant  # a NamedTuple of switches, which the network has as `variant`
    blocks: Callable[[N], Sequence[nn.Module]] = lambda _: ()
    cell: int = 1  # the network pads its input to a multiple of this
    tiles_alike: bool = False  # whether tiles that a host cuts come out as the whole image would
    float32_layers: Callable[[N], Sequence[nn.Module]] = lambda _: ()  # under mixed precision

    # For `export`. `onnx_form` writes the graph, with the blocks in the given type. A network
    # without one, or a subclass, is traced. A replacement is a class that is traced for another.
    onnx_form: Callable[[N, Value, torch.dtype], Value] | None = None
    onnx_replacements: Replacements = field(default_factory=dict)
    ncnn_replacements: Replacements = field(default_factory=dict)
    ncnn_unsupported_reason: str = ""  # empty if the network can run in ncnn

    # For `adapt`: the 3x3 convolution before the pixel shuffle, and the layers of a block which,
    # when they are zero, make it hand on its input.
    last_layer: str = ""
    branch_ends: Callable[[Any], Sequence[nn.Module]] = lambda _: ()

    # For the studies. `plain` is told whether it is being exported.
    plain: Callable[[N, Tensor, bool], Tensor] | None = None
    spatial_mixer: type[nn.Module] | None = None
    channel_mixer: type[nn.Module] | None = None
    feature_taps: Callable[[Any], dict[str, nn.Module]] = lambda block: {"Output": block}

    # For the fast back ends.
    code_digest: str = ""  # of the arch file that they restate, from engine/edits.py
    packing: Packing[N] | None = None
    striping: Striping[N] | None = None
    keeps_a_feature_map: bool = False  # of the whole image, so that memory grows with it
    training_settings: frozenset[str] = frozenset()  # attributes with no effect in eval mode

    @property
    def name(self) -> str:
        return self.network.__name__

    @property
    def arch(self) -> ModuleType:
        return sys.modules[self.network.__module__]

    def last_layer_of(self, network: nn.Module) -> Any:
        return network.get_submodule(self.last_layer)

    def read_switches(self, state: StateDict) -> dict[str, Any]:
        """Returns the value of every switch with which these weights were trained."""
        return self.variant._field_defaults | stored_switches(state)

    def read_options(self, state: StateDict) -> dict[str, Any]:
        """Returns the `network_g` options of these weights, without `type`."""
        return self.read_sizes(state) | self.read_switches(state)

    def switches(self, network: nn.Module) -> dict[str, Any]:
        return getattr(network, "variant", NoVariant())._asdict()

    def is_published(self, network: nn.Module) -> bool:
        return self.switches(network) == self.variant._field_defaults


def scale_of(network: nn.Module) -> int:
    return vars(network)["scale"]
