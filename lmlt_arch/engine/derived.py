"""The tuned path for other people's networks: their forward, with what of ours still applies."""

import copy
from typing import Any, cast

from torch import Tensor, nn

from lmlt_arch.engine.backend import in_precision
from lmlt_arch.engine.cpu.training import kernel_stand_ins
from lmlt_arch.engine.devices import arithmetic
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.engine.mixins import mixed_in
from lmlt_arch.engine.observers import needs_gradients, operators_are_observed
from lmlt_arch.engine.stand_ins import standing_in
from lmlt_arch.engine.stock import Stock, examine, top_level_names
from lmlt_arch.engine.tuned import Tuned, check_precision, tunable, tune
from lmlt_arch.families import FAMILIES, family_of
from lmlt_arch.families.family import VARIANT_KEY, Family

_PRECISION = "_lmlt_arch_precision"


class _Front(nn.Module):
    def forward(self, x: Tensor, *more: Any, **settings: Any) -> Any:
        if self.training or operators_are_observed() or needs_gradients(x, self.parameters()):
            return super().forward(x, *more, **settings)
        with arithmetic(x.device, "float32"), standing_in(kernel_stand_ins(self)):
            return super().forward(x, *more, **settings)

    def describe(self) -> str:
        """Which path inference takes now, for the log."""
        own = f"the forward of {type(self).__name__}"
        if trunk := _trunk(self):
            return f"{own}, whose calls of {_family(self).name}'s take {trunk.describe()}"
        kernels = ", with the CPU kernel in its unchanged layers" * bool(kernel_stand_ins(self))
        return f"{own}, {in_precision(vars(self)[_PRECISION], False)}{kernels}"


class _Behind(nn.Module):
    """What a subclass of a family reaches by `super().forward`."""

    def forward(self, x: Tensor) -> Tensor:
        trunk = None if self.training or operators_are_observed() else _trunk(self)
        return trunk.forward(x) if trunk else super().forward(x)


_BEHIND = {f: type(f"Behind{f.name}", (_Behind, f.network), {}) for f in FAMILIES}
globals().update({kind.__name__: kind for kind in _BEHIND.values()})  # where pickle looks for them


def _family(network: nn.Module) -> Family[Any]:
    return cast(Family[Any], family_of(network))


def _trunk(network: nn.Module) -> Tuned | None:
    """The modules that the family's forward uses, as a network of the family, if they are one."""
    if (family := family_of(network)) is None:
        return None
    view = copy.copy(network)
    view.__class__, view._parameters = family.network, {}
    view._modules = {name: network._modules.get(name) for name in top_level_names(family)}
    view._buffers = {key: value for key, value in network._buffers.items() if key == VARIANT_KEY}
    if any(hasattr(type(network), name) for name in view._modules):  # as a property
        return None
    if not isinstance(examine(view), Stock) or any(m.training for m in view.modules()):
        return None
    return tune(view, vars(network)[_PRECISION])


def tune_any(network: nn.Module, precision: str = "float32") -> Tuned:
    """As `tune`, for any network. One that has a `scale` of its own keeps it."""
    if tunable(network):
        return tune(network, precision)
    check_precision(precision)
    family = family_of(network)
    twin = mixed_in(network, _Front, *([_BEHIND[family]] if family else []))
    vars(twin)[_PRECISION] = precision
    if not hasattr(twin, "scale"):
        vars(twin)["scale"] = geometry_of(network).scale
    return cast(Tuned, twin.eval())
