"""What the tuned path asks of a back end."""

from typing import Protocol

from torch import Tensor

from lmlt_arch.engine.canvas import Canvas
from lmlt_arch.engine.stock import Stock


class Backend(Protocol):
    """It is offered only networks that are unedited, in eval mode, and not being observed."""

    def covers(self, stock: Stock) -> bool: ...

    def run(self, stock: Stock, images: Tensor, precision: str) -> Tensor: ...

    def paint(self, stock: Stock, images: Tensor, precision: str, canvas: Canvas) -> None:
        """As `run`, for one picture, and where it can without holding all of it in floats."""

    def describe(self, stock: Stock, precision: str) -> str:
        """For the log, where it follows "with"."""


def in_precision(wanted: str, available: bool) -> str:
    if available or wanted == "float32":
        return f"in {wanted}"
    return f"in float32 ({wanted} is not available on this path)"
