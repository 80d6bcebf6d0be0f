"""LMLT's layers, folded, in the order that the constructors in lmlt.h and lhsb.h read them."""

import math
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from lmlt_arch.archs.lmlt_arch import LHSB, LMLT, Block, WindowAttention
from lmlt_arch.families.layers import Convolution, Dense, Depthwise, Layer, Norm, read


def layers(network: LMLT) -> Iterator[Layer]:
    yield Dense(*read(network.to_feat))
    yield Convolution(*read(network.to_img[0]))
    for block in cast(Iterable[Block], network.feats):
        yield Norm(*read(block.norm1))
        yield from _levels(block.lhsb)
        yield Norm(*read(block.norm2))
        yield Convolution(*read(block.ccm.ccm[0]))
        yield Dense(*read(block.ccm.ccm[2]), reducible=True)


def _levels(lhsb: LHSB) -> Iterator[Layer]:
    aggr, aggr_bias = read(lhsb.aggr)
    aggr_by_level = np.split(aggr, 4, axis=1)[::-1]
    for level, attention in enumerate(cast(Iterable[WindowAttention], lhsb.mfr)):
        qkv, qkv_bias = read(attention.qkv)
        proj, proj_bias = read(attention.proj)
        c = len(proj)
        share = aggr_by_level[level]
        qkv[:c] *= math.log2(math.e) / math.sqrt(c)
        qkv_bias[:c] *= math.log2(math.e) / math.sqrt(c)
        yield Dense(qkv, qkv_bias)
        yield Depthwise(*read(attention.get_v))
        yield Dense(proj, proj_bias)
        yield Dense(share @ proj, share @ proj_bias + (aggr_bias if level == 0 else 0))
