"""Copies one module without copying its weights."""

from collections.abc import Mapping

from torch import nn


def shallow_copy(
    module: nn.Module,
    kind: type[nn.Module] | None = None,
    children: Mapping[str, nn.Module | None] | None = None,
) -> nn.Module:
    """The copy may have another class, and other modules in place of some of its children."""
    # `copy.copy` would leave a note on the class, which the fast path takes for an edit.
    copy = object.__new__(kind or type(module))
    vars(copy).update(vars(module), _modules={**module._modules, **(children or {})})
    return copy
