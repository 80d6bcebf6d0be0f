"""LMLT and ESCANet for BasicSR. Importing this package adds them to BasicSR's registries.

The names in `__all__` and `lmlt_arch.cli.main` are the public interface. The rest may change.
"""

import importlib
from typing import TYPE_CHECKING

from lmlt_arch.plugin.registration import attach_to_basicsr as _attach_to_basicsr

if TYPE_CHECKING:
    from lmlt_arch.api import load, register_spandrel, upscale
    from lmlt_arch.archs.escanet_arch import ESCANet
    from lmlt_arch.archs.lmlt_arch import LMLT
    from lmlt_arch.losses.fft_loss import FFTLoss

__all__ = ["LMLT", "ESCANet", "FFTLoss", "load", "register_spandrel", "upscale"]

# Each is imported at its first use, since torch alone takes seconds.
_MODULES = {
    "LMLT": "archs.lmlt_arch",
    "ESCANet": "archs.escanet_arch",
    "FFTLoss": "losses.fft_loss",
    **dict.fromkeys(("load", "register_spandrel", "upscale"), "api"),
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_attach_to_basicsr()
