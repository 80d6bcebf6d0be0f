"""Collects our own losses and optimizers, without importing BasicSR."""

import importlib
import pkgutil
from typing import TypeVar

SUFFIX = "_lmlt_arch"  # ours get a second name with it, in case a fork owns the first

AnyClass = TypeVar("AnyClass", bound=type)
_classes: list[type] = []


def register(kind: AnyClass) -> AnyClass:
    """A class decorator that lets option files name the class. Its folder says what it is."""
    _classes.append(kind)
    return kind


def registered_in(package: str) -> dict[str, type]:
    """Imports every file of a package such as "lmlt_arch.losses", and returns its classes."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
    return {kind.__name__: kind for kind in _classes if kind.__module__.startswith(package)}
