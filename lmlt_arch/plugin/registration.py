"""Registers our classes when BasicSR is imported, so that a program without it never waits."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lmlt_arch.common.registry import SUFFIX, registered_in
from lmlt_arch.plugin.patches import add_fft_loss_to_srmodel, make_importable


def attach_to_basicsr() -> None:
    if sys.modules.get("basicsr"):
        make_importable()
        _register()
    else:
        sys.meta_path.insert(0, _Finder())


def DamagedPhotoDataset(opt: dict[str, Any]) -> Any:
    """Stands for the class, whose module cannot be imported while BasicSR is being imported."""
    from lmlt_arch.data.degraded_dataset import DegradedDataset

    return DegradedDataset(opt)


def _register() -> None:
    from basicsr.utils.registry import ARCH_REGISTRY, DATASET_REGISTRY, LOSS_REGISTRY

    from lmlt_arch.families import FAMILIES

    entries: list[tuple[Any, Any]] = [(ARCH_REGISTRY, family.network) for family in FAMILIES]
    entries += [(LOSS_REGISTRY, loss) for loss in registered_in("lmlt_arch.losses").values()]
    for registry, ours in [*entries, (DATASET_REGISTRY, DamagedPhotoDataset)]:
        for name in (ours.__name__, ours.__name__ + SUFFIX):
            if name not in registry:
                registry._do_register(name, ours)  # older registries have no `suffix=`
    add_fft_loss_to_srmodel()


class _Finder:
    """Finds BasicSR where Python would, and wraps its loader. It ignores every other module."""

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
            _register()
