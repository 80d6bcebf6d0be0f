"""Tells whether a network's code is still the code that the fast back ends restate.

A test image cannot tell, since an edit may act only on other inputs, as tiling does on large ones.
"""

import ast
import functools
import hashlib
import inspect
import io
import tokenize
from types import ModuleType
from typing import Any

from torch import nn

from lmlt_arch.engine.structure import replaced_class
from lmlt_arch.families.family import Family

_OWNERS = ("torch", "lmlt_arch", "typing", "builtins")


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
