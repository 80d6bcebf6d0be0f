"""Collects our own losses, metrics and optimizers, without importing BasicSR."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

SUFFIX = "_lmlt_arch"  # ours get a second name with it, in case a fork owns the first
SPANDREL_TYPE = "Spandrel" + SUFFIX  # the `network_g` of a test whose weights spandrel recognises
# BasicSR falls back on a name with this ending. So a user or a fork can still take the plain one.
FALLBACK = "_basicsr"
FORK_SUFFIX = "Plugin"  # `install` adds it to a name that the fork already has

Entry = TypeVar("Entry", bound=Callable[..., Any])
_entries: list[Any] = []


def register(entry: Entry) -> Entry:
    """A decorator that lets option files name a class or function. Its folder says what it is."""
    _entries.append(entry)
    return entry


def registered_in(package: str) -> dict[str, Any]:
    """Imports every file of a package such as "lmlt_arch.losses", and returns its entries."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
    return {entry.__name__: entry for entry in _entries if entry.__module__.startswith(package)}
