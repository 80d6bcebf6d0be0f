"""Readying a network for its training step."""

import torch
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.engine.cpu.training import kernel_stand_ins, speed_up_training
from lmlt_arch.engine.gpu.attention import MAX_CHANNELS, TritonAttention, fits, obstacle
from lmlt_arch.engine.stand_ins import put_in, unrounded_ends
from lmlt_arch.engine.stock import code_obstacle
from lmlt_arch.families import family_of


def triton_obstacle(network: nn.Module, device: torch.device) -> str | None:
    if reason := code_obstacle(network):
        return reason
    if not any(map(fits, network.modules())):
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
    differs = precision == "float32" and not compiled and kernel_stand_ins(network)
    return ["torch", "auto"] if differs else ["torch"]


def ready_for_training(network: nn.Module, precision: str, kernel: str) -> None:
    """In place. The parameters and their keys stay as they are."""
    if kernel == "triton":
        if reason := triton_obstacle(network, next(network.parameters()).device):
            raise UserError(f"train.kernel: triton cannot be used, since {reason}.")
        put_in(dict.fromkeys(filter(fits, network.modules()), TritonAttention))
    elif (kernel, precision) == ("auto", "float32"):
        speed_up_training(network)
    if precision != "float32" and (family := family_of(network)):
        put_in(unrounded_ends(family, network))
