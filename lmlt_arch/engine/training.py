"""Readying a network for its training step."""

import torch
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.engine.cpu.training import speed_up_training
from lmlt_arch.engine.gpu.attention import MAX_CHANNELS, TritonAttention, fits, obstacle
from lmlt_arch.engine.stand_ins import unrounded_ends
from lmlt_arch.engine.stock import Edited, Stock, examine
from lmlt_arch.families import family_of_class


def triton_obstacle(network: nn.Module, device: torch.device) -> str | None:
    found = examine(network)
    if isinstance(found, Edited):
        return found.reason
    if not any(map(fits, found.modules.values())):
        return (
            f"it serves LMLT's attention with one head of at most {MAX_CHANNELS} channels, "
            "LePE and no attn_drop_rate"
        )
    return obstacle(device)


def kernels_for(
    network: nn.Module, device: torch.device, precision: str, compiled: bool
) -> list[str]:
    """The values of `train.kernel` that differ in effect."""
    if device.type == "cuda":
        return ["torch"] if triton_obstacle(network, device) else ["torch", "triton"]
    differs = precision == "float32" and not compiled and isinstance(examine(network), Stock)
    return ["torch", "auto"] if differs else ["torch"]


def ready_for_training(network: nn.Module, precision: str, kernel: str) -> None:
    """In place. The parameters and their keys stay as they are."""
    if kernel == "triton":
        if reason := triton_obstacle(network, next(network.parameters()).device):
            raise UserError(f"train.kernel: triton cannot be used, since {reason}.")
        for level in filter(fits, network.modules()):
            level.__class__ = TritonAttention
    elif (kernel, precision) == ("auto", "float32") and isinstance(examine(network), Stock):
        speed_up_training(network)
    if precision != "float32" and (family := family_of_class(type(network))):
        for layer, kind in unrounded_ends(family, network).items():
            layer.__class__ = kind
