"""Our names in BasicSR's registries."""

from typing import Any

from lmlt_arch.common.errors import UserError, nearest
from lmlt_arch.families import FAMILIES
from lmlt_arch.plugin.loss import FFTLoss

SUFFIX = "_lmlt_arch"  # under this second name ours are reachable where a fork owns the first


def register() -> None:
    # Not at the top: importing BasicSR calls this function.
    from basicsr.utils.registry import ARCH_REGISTRY, LOSS_REGISTRY

    networks: list[tuple[Any, type]] = [(ARCH_REGISTRY, family.network) for family in FAMILIES]
    for registry, ours in (*networks, (LOSS_REGISTRY, FFTLoss)):
        for name in (ours.__name__, ours.__name__ + SUFFIX):
            if name not in registry:
                registry._do_register(name, ours)  # older registries have no `suffix=`


def look_up(registry: Any, name: str, where: str) -> Any:
    known = registry if isinstance(registry, dict) else dict(iter(registry))
    found = known.get(name) or known.get(f"{name}_basicsr")
    if found is None:
        choices = sorted(choice for choice in known if not choice.endswith(SUFFIX))
        raise UserError(f"{where}: nothing is registered as {name}. {nearest(name, choices)}")
    return found
