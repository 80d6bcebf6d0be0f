"""ESCANet's layers, folded, in the order that the constructors in escanet.h read them."""

from collections.abc import Iterable, Iterator
from typing import cast

from torch import nn

from lmlt_arch.archs.escanet_arch import CEM, SEM, Block, ESCANet, Variant
from lmlt_arch.families.layers import Convolution, Dense, Depthwise, Layer, Norm, read


def covers(network: ESCANet) -> bool:
    return network.layout == "split" and network.layer_norm and network.variant == Variant()


def layers(network: ESCANet) -> Iterator[Layer]:
    yield Dense(*read(network.head))
    yield Convolution(*read(network.tail[0]))
    for block in cast(Iterable[Block], network.unimix):
        yield from _sem(*cast(tuple[nn.Module, SEM], block.se_block))
        yield from _cem(*cast(tuple[nn.Module, CEM], block.ce_block))


def _sem(norm: nn.Module, sem: SEM) -> Iterator[Layer]:
    ccm, ccm_bias = read(sem.ccm)
    half = len(ccm) // 2
    yield Norm(*read(norm))
    yield Dense(ccm[:half], ccm_bias[:half], reducible=True)
    yield Dense(ccm[half:], ccm_bias[half:], reducible=True)
    yield Depthwise(*read(sem.depthwise))
    yield Dense(*read(sem.pointwise))
    yield sem.eca_layer.conv.weight.detach().numpy()
    yield Norm(*read(sem.layernorm))
    yield Dense(*read(sem.last_pointwise), reducible=True)


def _cem(norm: nn.Module, cem: CEM) -> Iterator[Layer]:
    expand, expand_bias = read(cem.path_q[1])
    reduce, reduce_bias = read(cem.path_q[2])
    out, out_bias = read(cast(nn.Conv2d, cem.proj_out))
    half = len(out) // 2
    yield Norm(*read(norm))
    yield Dense(*read(cem.proj), reducible=True)
    yield Depthwise(*read(cem.path_q[0]))
    yield Dense(reduce @ expand, reduce @ expand_bias + reduce_bias, reducible=True)
    yield Dense(out[:, :half], out_bias, reducible=True)
    yield Dense(out[:, half:], 0 * out_bias, reducible=True)
