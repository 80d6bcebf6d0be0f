"""Tells in a fraction of a millisecond whether a network has changed since it was examined."""

import sys
from itertools import chain
from operator import attrgetter, methodcaller

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as every_module


class Snapshot:
    """Remembers all that a network's forward reaches by name, except the values of its weights.

    That is the attributes, children, parameters and hooks of each module, the methods and constants
    of its classes and their files, and where the weights are stored. The network has no hooks yet.
    """

    def __init__(self, network: nn.Module, weights: list[Tensor]) -> None:
        self.modules = list(network.modules())
        self.classes = list(map(type, self.modules))
        bases = {base for kind in self.classes for base in kind.__mro__} - {nn.Module, object}
        files = {sys.modules[kind.__module__] for kind in self.classes} | {F}
        self.namespaces = list(map(vars, (*self.modules, *bases, *files)))
        self.copies = list(map(dict, self.namespaces))

        self.parents = [module for module in self.modules if module._modules]
        self.owners = [module for module in self.modules if module._parameters]
        self.members = self._members()
        self.empty: list[object] = [every_module._global_forward_hooks]
        self.empty.append(every_module._global_forward_pre_hooks)
        for module in self.modules:
            held = module._forward_hooks, module._forward_pre_hooks, module._modules
            self.empty += [dictionary for dictionary in held if not dictionary]

        self.weights, self.aliases = weights, [weight.detach() for weight in weights]
        self.addresses = list(map(Tensor.data_ptr, weights))  # `share_memory_` moves aliases too

    def is_current(self) -> bool:
        """Each comparison loops in C, and skips an unchanged object without looking at it."""
        try:
            return (
                self.namespaces == self.copies
                and not any(self.empty)
                and self._members() == self.members
                and list(map(type, self.modules)) == self.classes
                and list(map(Tensor.data_ptr, self.weights)) == self.addresses
                and all(map(Tensor.is_set_to, self.weights, self.aliases))
            )
        except (RuntimeError, ValueError, TypeError):  # `==` met a new tensor or array
            return False

    def _members(self) -> list[int]:
        """Lists the identities of the children and parameters. `==` would miss their order."""
        children = map(attrgetter("_modules"), self.parents)
        dictionaries = chain(children, map(attrgetter("_parameters"), self.owners))
        return list(map(id, chain.from_iterable(map(methodcaller("values"), dictionaries))))
