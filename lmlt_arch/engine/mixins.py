"""Adding behaviour to someone else's network, which keeps its name, keys and class."""

import functools
from typing import Any

from torch import nn


def mixed_in(network: nn.Module, front: type, *behind: type) -> nn.Module:
    """A twin whose class has these before and behind its own.

    It shares the network's attributes, so what a forward keeps on itself is not lost with the twin.
    """
    twin = _blank((front, _recipe(type(network)), *behind))
    object.__setattr__(twin, "__dict__", vars(network))
    return twin


def _recipe(kind: type) -> Any:
    return vars(kind).get("_recipe", kind)


@functools.cache
def _class_of(recipe: Any) -> type[nn.Module]:
    if isinstance(recipe, type):
        return recipe

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        """Pickle would look for the class by its name, and find the original."""
        return _blank, (recipe,), vars(self)

    bases = tuple(map(_class_of, recipe))
    members = {"_recipe": recipe, "__reduce_ex__": reduce, "__module__": bases[1].__module__}
    return type(bases[1].__name__, bases, members)


def _blank(recipe: Any) -> nn.Module:
    return object.__new__(_class_of(recipe))
