"""Registers our classes when BasicSR is imported, so that a program without it never waits."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from lmlt_arch.common.registry import FALLBACK, FORK_SUFFIX, SUFFIX, registered_in
from lmlt_arch.plugin.patches import add_fft_loss_to_srmodel, make_importable

# The other losses, and the metrics, have names that many users have given to their own code.
_OWN_LOSSES = ("FFTLoss", "LumaRMSELoss")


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


def Spandrel(weights: str, key: str | None = None) -> Any:
    """Stands for whichever network spandrel finds in a checkpoint, with its weights loaded."""
    from lmlt_arch.weights.checkpoints import read_checkpoint
    from lmlt_arch.weights.loading import through_spandrel

    return through_spandrel(read_checkpoint(Path(weights), key))


def _register() -> None:
    from basicsr.utils import registry

    from lmlt_arch.families import FAMILIES
    from lmlt_arch.losses.resnet_features import ResNetFeatureDiscriminator

    def add(kind: Any, ours: Any, *endings: str) -> None:
        for ending in endings:
            name = ours.__name__ + ending
            if name not in kind:
                kind._do_register(name, ours)  # older registries have no `suffix=`

    for family in FAMILIES:
        add(registry.ARCH_REGISTRY, family.network, "", SUFFIX, FORK_SUFFIX + FALLBACK)
    add(registry.ARCH_REGISTRY, Spandrel, SUFFIX)
    add(registry.ARCH_REGISTRY, ResNetFeatureDiscriminator, "", SUFFIX)
    add(registry.DATASET_REGISTRY, DamagedPhotoDataset, "", SUFFIX)
    for loss in registered_in("lmlt_arch.losses").values():
        add(registry.LOSS_REGISTRY, loss, "" if loss.__name__ in _OWN_LOSSES else FALLBACK, SUFFIX)
    for metric in registered_in("lmlt_arch.metrics").values():
        add(registry.METRIC_REGISTRY, metric, FALLBACK, SUFFIX)
    add_fft_loss_to_srmodel()


class _Finder:
    """Finds BasicSR where Python would, and wraps its loader. It ignores every other module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "basicsr":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec:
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
