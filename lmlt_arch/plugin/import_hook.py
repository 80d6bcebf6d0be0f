"""Joining BasicSR when it is imported, so that a program without it never waits for it."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lmlt_arch.plugin.patches import make_importable, teach_srmodel_fft_loss


def attach_to_basicsr() -> None:
    if sys.modules.get("basicsr"):
        make_importable()
        _join()
    else:
        sys.meta_path.insert(0, _Finder())


def _join() -> None:
    from lmlt_arch.plugin.registration import register

    register()
    teach_srmodel_fft_loss()


class _Finder:
    """Finds BasicSR where Python would, and no other module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "basicsr":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, package: Any) -> None:
        package.__loader__ = package.__spec__.loader = self.loader
        make_importable()
        self.loader.exec_module(package)
        if importlib.util.find_spec("basicsr.utils.registry"):  # forks such as NAFNet have none
            _join()
