"""Our names in BasicSR's registries, and finding anyone's."""

import sys
from typing import Any

from lmlt_arch.common.custom_code import import_workspace, namesakes
from lmlt_arch.common.errors import UserError, suggestion
from lmlt_arch.common.tracebacks import is_user_code
from lmlt_arch.families import FAMILIES
from lmlt_arch.losses.fft_loss import FFTLoss
from lmlt_arch.losses.luma_loss import LumaRMSELoss
from lmlt_arch.weights.loading import SUFFIX


class NotRegistered(UserError):
    pass


def DamagedPhotoDataset(section: dict[str, Any], channels: int = 3) -> Any:
    """The class itself cannot be registered: its module imports BasicSR, which calls `register`."""
    from lmlt_arch.data.degraded_dataset import DegradedDataset

    return DegradedDataset(section, channels)


def register() -> None:
    # Not at the top: importing BasicSR calls this function.
    from basicsr.utils.registry import ARCH_REGISTRY, DATASET_REGISTRY, LOSS_REGISTRY

    networks: list[tuple[Any, type]] = [(ARCH_REGISTRY, family.network) for family in FAMILIES]
    others: list[tuple[Any, Any]] = [
        (LOSS_REGISTRY, FFTLoss),
        (LOSS_REGISTRY, LumaRMSELoss),
        (DATASET_REGISTRY, DamagedPhotoDataset),
    ]
    for registry, ours in (*networks, *others):
        for name in (ours.__name__, ours.__name__ + SUFFIX):
            if name not in registry:
                registry._do_register(name, ours)  # older registries have no `suffix=`


def look_up(registry: Any, name: str, where: str) -> Any:
    """A name that is not registered has a command import the workspace's custom/."""
    if found := _registered(registry, name):
        module = sys.modules.get(getattr(found, "__module__", ""))
        if not is_user_code(getattr(module, "__file__", None)) and (files := namesakes(name)):
            raise UserError(
                f"{where}: {files[0]} defines {name}, but that name is taken, so yours would "
                "not be used. Give yours another name."
            )
        return found
    if import_workspace(name):
        advice = "Your own code goes into custom/, or after --import, with"
    else:
        advice = "Import the module that defines it first, which registers it with"
    if found := _registered(registry, name):
        return found
    choices = sorted(choice for choice, _ in registry if not choice.endswith(SUFFIX))
    raise NotRegistered(
        f"{where}: nothing is registered as {name}. {suggestion(name, choices)}\n"
        f"{advice} @{registry._name.upper()}_REGISTRY.register()."
    )


def _registered(registry: Any, name: str) -> Any:
    known = dict(iter(registry))
    return known.get(name) or known.get(f"{name}_basicsr")
