"""The Triton kernel as a back end: strips, with each level of attention in one launch."""

import os
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lmlt_arch.common.errors import UserError
from lmlt_arch.engine.backend import in_precision
from lmlt_arch.engine.gpu.attention import TritonAttention, fits, obstacle
from lmlt_arch.engine.stand_ins import twin_with
from lmlt_arch.engine.stock import Stock
from lmlt_arch.engine.strips import Strips


class TritonStrips(Strips):
    def covers(self, stock: Stock) -> bool:
        # Only on request: it compiles for seconds, and on an H200 did not beat the plain network.
        if os.environ.get("LMLT_ARCH_KERNEL") != "triton":
            return False
        if reason := obstacle(stock.device):
            raise UserError(f"LMLT_ARCH_KERNEL=triton cannot run on {stock.device}: {reason}.")
        attends = any(map(fits, stock.modules.values()))
        return attends and stock.dtype == torch.float32 and super().covers(stock)

    def _strips(self, stock: Stock, images: Tensor) -> Iterator[Tensor]:
        levels = dict.fromkeys(filter(fits, stock.modules.values()), TritonAttention)
        twin = twin_with(stock.network, levels)
        return super()._strips(replace(stock, network=twin), images)

    def describe(self, stock: Stock, precision: str) -> str:
        digits = in_precision(precision, stock.device.type == "cuda")
        return f"the Triton kernel on {stock.device}, {digits}"
