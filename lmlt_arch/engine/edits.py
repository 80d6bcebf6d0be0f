"""Tells whether a network, or its code, is no longer what the fast back ends restate.

A test image cannot tell, since an edit may act only on other inputs, as tiling does on large ones.
"""

import ast
import functools
import hashlib
import inspect
import io
import sys
import tokenize
from itertools import chain
from operator import attrgetter, methodcaller
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as every_module

from lmlt_arch.engine.structure import replaced_class
from lmlt_arch.families.family import Family

_OWNERS = ("torch", "lmlt_arch", "typing", "builtins")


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

        self.weights = weights
        self.aliases = [weight.detach() for weight in weights]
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


def code_edit(family: Family[Any], network: nn.Module) -> str | None:
    """Returns what was edited in the arch file, or patched since it was imported, or None."""
    if family.code_digest and code_digest(family.arch) not in (family.code_digest, None):
        return f"the code of {family.arch.__name__} was edited"
    arch = family.arch.__name__
    kinds = {base for module in network.modules() for base in replaced_class(module).__mro__}
    owners: list[Any] = [family.arch, *(kinds - {nn.Module, object})]
    for owner in owners:
        is_ours = owner is family.arch or owner.__module__ == arch
        for name, item in vars(owner).items():
            # Libraries patch how torch's layers are built, which structure.py sees by its result.
            runs = is_ours or "forward" in name or name == "__call__"
            if runs and callable(item) and _is_foreign(item, arch):
                return f"{owner.__name__}.{name} was patched"
    return None


def _is_foreign(item: Any, arch: str) -> bool:
    """A function's globals tell where it was written. A wrapper may have copied its name."""
    module = getattr(item, "__globals__", {}).get("__name__")
    module = module or (item if isinstance(item, type) else type(item)).__module__
    if module != arch and module.partition(".")[0] not in _OWNERS:
        return True
    return hasattr(item, "__wrapped__") and _is_foreign(item.__wrapped__, arch)


@functools.cache
def code_digest(module: ModuleType) -> str | None:
    """Returns a digest of a module's source without its comments, docstrings and empty lines."""
    try:
        source = inspect.getsource(module)
    except OSError:  # a frozen program has no source, and nobody edits it
        return None
    lines = source.splitlines()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            for row in range(node.lineno - 1, node.end_lineno or 0):
                lines[row] = ""
    code = "\n".join(line.rstrip() for line in lines if line.strip())
    return hashlib.sha256(code.encode()).hexdigest()[:16]
