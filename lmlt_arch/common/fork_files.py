"""Lets the files of another repository's basicsr/archs/ be imported from custom/, unchanged."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

ARCHS = "basicsr.archs"


@contextmanager
def as_archs_of_basicsr(siblings: list[str], is_refused: Callable[[str], Any]) -> Iterator[None]:
    """Makes `basicsr.archs.NAME` mean the sibling module that is called NAME.

    Forks also copy and edit BasicSR's own files. Such a copy takes the place of the original
    while this lasts. If it registers a taken name that option files cannot use anyway, because
    `is_refused` says so, the registration is skipped.
    """
    archs = importlib.import_module(ARCHS)
    registry = archs.ARCH_REGISTRY
    register = registry._do_register

    def register_unless_taken(name: str, network: Any, suffix: str | None = None) -> None:
        owner = dict(iter(registry)).get(f"{name}_{suffix}" if suffix else name)
        is_copy = owner and owner.__module__.startswith(ARCHS) and is_refused(name)
        if not is_copy:
            register(name, network, suffix)

    with ExitStack() as undo:
        registry._do_register = register_unless_taken
        undo.callback(setattr, registry, "_do_register", register)
        for sibling in siblings:
            stem = sibling.rpartition(".")[2]
            original = sys.modules.get(f"{ARCHS}.{stem}")
            if original or not hasattr(archs, stem):  # such as `build_network`
                _put(archs, stem, _view(sibling, stem, original))
            if original:
                undo.callback(_put, archs, stem, original)
        yield


def _put(archs: ModuleType, stem: str, module: ModuleType) -> None:
    vars(archs)[stem] = sys.modules[f"{ARCHS}.{stem}"] = module


def _view(sibling: str, stem: str, original: ModuleType | None) -> ModuleType:
    """Returns a module that imports the sibling when it is used. The original fills any gaps."""

    def attribute(name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        found = vars(original or view) | vars(importlib.import_module(sibling))
        found.setdefault("__all__", [key for key in found if not key.startswith("_")])
        if name not in found:
            raise AttributeError(f"module {sibling!r} has no attribute {name!r}")
        return found[name]

    view = ModuleType(f"{ARCHS}.{stem}")
    vars(view)["__getattr__"] = attribute
    return view
