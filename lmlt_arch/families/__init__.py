"""One record for each network. A module or folder here that defines `FAMILY` is found by itself."""

import importlib
import pkgutil
from typing import Any

from torch import nn

from lmlt_arch.common.registry import FORK_SUFFIX, SUFFIX
from lmlt_arch.families.family import Family
from lmlt_arch.families.sizes import StateDict

_MODULES = [importlib.import_module(m.name) for m in pkgutil.iter_modules(__path__, f"{__name__}.")]
FAMILIES: list[Family[Any]] = [module.FAMILY for module in _MODULES if hasattr(module, "FAMILY")]


def family_of(network: nn.Module) -> Family[Any] | None:
    """Returns the family of a network, also if its class is a subclass of the family's."""
    return next((family for family in FAMILIES if isinstance(network, family.network)), None)


def family_of_class(kind: object) -> Family[Any] | None:
    """Returns the family of exactly this class. A subclass may compute something else."""
    return next((family for family in FAMILIES if kind is family.network), None)


def is_family_name(name: str) -> bool:
    return any(name == f.name + ending for f in FAMILIES for ending in ("", SUFFIX, FORK_SUFFIX))


def recognise(state: StateDict) -> Family[Any] | None:
    return next((family for family in FAMILIES if family.recognises(state)), None)
