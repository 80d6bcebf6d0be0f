"""The tuned path: the first back end that covers a network, or else the network's own forward."""

import copy
from collections.abc import Callable
from functools import partial
from typing import cast

from torch import Tensor, nn

from lmlt_arch.common.errors import UserError, nearest
from lmlt_arch.engine.backend import Backend, in_precision
from lmlt_arch.engine.canvas import Canvas
from lmlt_arch.engine.cpu.inference import FusedKernel
from lmlt_arch.engine.devices import PRECISIONS, arithmetic
from lmlt_arch.engine.gpu.inference import TritonStrips
from lmlt_arch.engine.observers import is_hooked, needs_gradients, operators_are_observed
from lmlt_arch.engine.stock import Edited, Stock, examine
from lmlt_arch.engine.strips import Strips, WholeImage
from lmlt_arch.families import FAMILIES

BACKENDS: tuple[Backend, ...] = (TritonStrips(), FusedKernel(), Strips(), WholeImage())


class Tuned(nn.Module):
    """Goes in front of a family's network, and computes what that would."""

    precision: str
    scale: int

    def forward(self, x: Tensor) -> Tensor:
        if self.training or operators_are_observed() or type(x) not in (Tensor, nn.Parameter):
            return super().forward(x)
        found = self._examined()
        weights = found.weights if isinstance(found, Stock) else self.parameters()
        if needs_gradients(x, weights):
            return super().forward(x)
        if isinstance(found, Edited):
            with arithmetic(x.device, "float32"):
                return super().forward(x)
        _check_images(x, found)
        return _backend(found).run(found, x, self.precision)

    def describe(self) -> str:
        """Which path inference takes now, for the log."""
        found = self._examined()
        if isinstance(found, Stock):
            return _backend(found).describe(found, self.precision)
        return f"its own forward, {in_precision(self.precision, False)}, since {found.reason}"

    def _examined(self) -> Stock | Edited:
        found = examine(self)
        for path, module in found.modules.items() if isinstance(found, Stock) else ():
            if is_hooked(module):
                return Edited(f"{path or 'it'} has a hook")
            if module.training:
                return Edited(f"{path or 'it'} is in training mode")
        return found


def painter(model: nn.Module, x: Tensor) -> Callable[[Canvas], None] | None:
    """What puts the model's output for `x` on a canvas, if a back end covers the model."""
    if type(model) not in _TUNED.values() or operators_are_observed():
        return None
    tuned = cast(Tuned, model)
    if not isinstance(found := tuned._examined(), Stock):
        return None
    _check_images(x, found)
    return partial(_backend(found).paint, found, x, tuned.precision)


def _backend(stock: Stock) -> Backend:
    return next(backend for backend in BACKENDS if backend.covers(stock))


def _check_images(x: Tensor, stock: Stock) -> None:
    if x.ndim != 4 or x.shape[1] != stock.channels or x.numel() == 0:
        raise UserError(
            f"Expected images of shape (N, {stock.channels}, H, W), not {tuple(x.shape)}."
        )
    if (x.dtype, x.device) != (stock.dtype, stock.device):
        raise UserError(
            f"The images are {x.dtype} on {x.device}, "
            f"but the network is {stock.dtype} on {stock.device}."
        )


_TUNED: dict[type, type[Tuned]] = {
    f.network: type(f"Tuned{f.name}", (Tuned, f.network), {"STANDS_FOR": f.network})
    for f in FAMILIES
}
globals().update({kind.__name__: kind for kind in _TUNED.values()})  # where pickle looks for them


def tunable(network: nn.Module) -> bool:
    """Subclasses are not: they may compute something else."""
    return type(network) in _TUNED


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise UserError(f"There is no precision {precision}. {nearest(precision, PRECISIONS)}")


def tune(network: nn.Module, precision: str = "float32") -> Tuned:
    """A twin on the tuned path. It shares the network's modules, and puts them in eval mode."""
    check_precision(precision)
    twin = cast(Tuned, copy.copy(network))
    twin.__class__, twin.precision = _TUNED[type(network)], precision
    return twin.eval()
