"""Limits the size of a network that is built from an option file or a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lmlt_arch.common.errors import UserError

MAX_PARAMETERS = 10**9
MAX_TENSORS = 10_000


class TooLarge(UserError):
    pass


def check_limits(what: object, parameters: int, tensors: int, limit: int = MAX_PARAMETERS) -> None:
    if tensors > MAX_TENSORS or parameters > limit:
        raise TooLarge(
            f"{what} is past the limit of {limit:,} parameters in {MAX_TENSORS:,} tensors. "
            "Check its sizes."
        )


@contextmanager
def within_limits(what: object, limit: int = MAX_PARAMETERS) -> Iterator[None]:
    """Stops a constructor before wrong sizes cost it hours, or all memory."""
    tensors = parameters = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal tensors, parameters
        if parameter is not None and not nn.parameter.is_lazy(parameter):
            tensors = tensors + 1
            parameters = parameters + parameter.numel()
        check_limits(what, parameters, tensors, limit)

    with register_module_parameter_registration_hook(count):
        yield
