"""Whether a family's code is still the code that the fast back ends implement.

Researchers edit the arch file of a checkout, and patch its classes while Python runs.
"""

import functools
import hashlib
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from lmlt_arch.families.family import Family

_METHODS = {"__init__", "__call__", "forward", "_conv_forward"}


@functools.cache
def source_digest(arch: ModuleType) -> str:
    """Comments and blank lines do not count."""
    lines = Path(str(arch.__file__)).read_text(encoding="utf-8").splitlines()
    code = filter(None, (line.partition("#")[0].rstrip() for line in lines))
    return hashlib.sha256("\n".join(code).encode()).hexdigest()[:16]


def code_edit(family: Family[Any]) -> str | None:
    """What was changed, if anything."""
    if family.source_digest and family.source_digest != source_digest(family.arch):
        return f"{Path(str(family.arch.__file__)).name} was edited"
    now, written = _definitions(family.arch), _as_written(family.arch)
    # A new global changes nothing, and `torch.compile` leaves some. A new method may.
    for name in (*written, *(name for name in now if "." in name)):
        if now.get(name) != written.get(name):
            return f"{name} was patched"
    return None


def patched_layer(kinds: Iterable[type[nn.Module]]) -> str | None:
    """Torch's code is not ours to pin, but a method from another file shows."""
    bases = {base for kind in kinds for base in kind.__mro__} - {nn.Module}
    for base in (base for base in bases if base.__module__.startswith("torch.")):
        for name in _METHODS & vars(base).keys():
            if getattr(vars(base)[name], "__globals__", {}).get("__name__") != base.__module__:
                return f"{base.__name__}.{name} was patched"
    return None


@functools.cache
def _as_written(arch: ModuleType) -> dict[str, object]:
    """From a second import of the file, since a patch may be older than this module."""
    spec: Any = arch.__spec__
    untouched = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(untouched)
    return _definitions(untouched)


def _definitions(arch: ModuleType) -> dict[str, object]:
    """Functions, methods and constants, in a form that is equal between two imports."""
    found: dict[str, object] = {}
    for name, value in vars(arch).items():
        if isinstance(value, type) and value.__module__ == arch.__name__:
            members = vars(value) if issubclass(value, nn.Module) else {}
            for key, member in members.items():
                if callable(member) or not key.startswith("__"):
                    found[f"{name}.{key}"] = getattr(member, "__func__", member)
        elif not name.startswith("__"):
            found[name] = value
    return {name: getattr(value, "__code__", value) for name, value in found.items()}
