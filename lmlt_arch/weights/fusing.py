"""Merges the training branches of a re-parameterized network, as its paper does for inference."""

import copy
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lmlt_arch.common.errors import first_line
from lmlt_arch.engine.devices import device_of
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.engine.memory import tensors_in

# Each of these merges a module permanently, as in RepVGG and timm.
SWITCHES = ("switch_to_deploy", "switch_deploy", "reparameterize", "reparam", "fuse_model", "fuse")
# Each of these merges a kernel again in every forward pass, as in SPAN and ECBSR.
RECOMPUTED = ("update_params", "rep_params")
TOLERANCE = 1e-3  # of the output's range, or of 1 if that is more. A grey level is 4e-3


@torch.no_grad()
def fused(network: nn.Module) -> nn.Module:
    """Returns a fused copy. Without branches, or if the copy is wrong, it returns `network`."""
    if not any(_method(module, SWITCHES + RECOMPUTED) for module in network.modules()):
        return network
    try:
        with torch.random.fork_rng(devices=[]):
            merged = copy.deepcopy(network).eval()
            image = _test_image(network)
            expected = merged(image)
            changed: list[nn.Module] = []
            merged = _fuse(merged, changed).to(image.device).eval()
            _drop_unused(merged, changed, image)
            gap = float((merged(image) - expected).abs().max())
        if gap <= TOLERANCE * max(float(expected.abs().max()), 1):
            return merged.requires_grad_(False)
        fault = f"its output would change by {gap:.2g}"
    except Exception as error:  # it is other people's code
        fault = f"that fails with {type(error).__name__}: {first_line(error)}"
    print(f"Warning: {type(network).__name__} is not fused, since {fault}.", file=sys.stderr)
    return network


def _test_image(network: nn.Module) -> Tensor:
    shape = (1, geometry_of(network).channels, 64, 64)
    generator = torch.Generator().manual_seed(0)
    device = device_of(network)
    return (0.25 + 0.5 * torch.rand(shape, generator=generator)).to(device)


def _method(module: nn.Module, names: tuple[str, ...]) -> str | None:
    """Returns the first of these that the module has as a method without required arguments."""
    for name in names:
        method = getattr(module, name, None)
        if inspect.ismethod(method):
            arguments = inspect.signature(method).parameters.values()
            if all(
                a.default is not a.empty or a.kind in (a.VAR_POSITIONAL, a.VAR_KEYWORD)
                for a in arguments
            ):
                return name
    return None


def _fuse(module: nn.Module, changed: list[nn.Module]) -> nn.Module:
    """Works from the top, since a parent merges its children's kernels, or fuses them itself."""
    before = {child: list(child.state_dict()) for child in module.modules()}
    switch = _method(module, SWITCHES)
    recomputed = _method(module, RECOMPUTED)
    if switch:
        result = getattr(module, switch)()
        module = result if isinstance(result, nn.Module) else module
    elif recomputed:
        _compute_once(module, recomputed)
    if switch or recomputed:
        changed.append(module)
    for key, child in module.named_children():
        if before.get(child) == list(child.state_dict()):  # else the parent has fused it
            setattr(module, key, _fuse(child, changed))
    return module


def _compute_once(module: nn.Module, name: str) -> None:
    """Keeps any tensors that the method returns as parameters, and has it return those."""
    result = getattr(module, name)()
    tensors = result if isinstance(result, tuple | list) else ()
    module.merged = nn.ParameterList(tensor.detach().clone() for tensor in tensors)
    setattr(module, name, partial(tuple, module.merged))


class _Operands(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = tensors_in([*args, *(kwargs or {}).values()])
        self.storages.update(tensor.untyped_storage().data_ptr() for tensor in tensors)
        return func(*args, **(kwargs or {}))


def _drop_unused(network: nn.Module, changed: list[nn.Module], image: Tensor) -> None:
    """Many implementations keep the branches that they have merged."""
    with _Operands() as operands:
        network(image)
    for module in {module for parent in changed for module in parent.modules()}:
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.untyped_storage().data_ptr() not in operands.storages:
                module.register_parameter(name, None)
