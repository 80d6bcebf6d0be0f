"""Finding and calling the fused CPU kernel."""

import ctypes
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lmlt_arch.archs.lmlt_arch import LMLT
from lmlt_arch.common.errors import UserError, nearest
from lmlt_arch.engine.cpu.packing import Array, pack

BUILDS = ("generic", "avx2", "avx512", "avx512_bf16")  # each needs more of the processor
FOLDER = Path(__file__).with_name("kernel")


class _Job(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("weights", "input", "output")),
        *((name, ctypes.c_int) for name in ("batch", "height", "width", "scale")),
        *((name, ctypes.c_int) for name in ("blocks", "threads")),
        *((name, ctypes.c_void_p) for name in ("gradient", "openmp")),
    ]


@dataclass(frozen=True)
class Kernel:
    build: str
    library: ctypes.CDLL

    @property
    def has_bfloat16(self) -> bool:
        return self.build == BUILDS[-1]

    def run(self, network: Any, images: Tensor, bfloat16: bool) -> Tensor:
        weights = _packed(network, bfloat16 and self.has_bfloat16)
        pixels = np.ascontiguousarray(images.detach().numpy())
        (n, _, h, w), s = pixels.shape, network.scale
        output = np.empty((n, 3, h * s, w * s), np.float32)
        if isinstance(network, LMLT):
            entry, blocks = "run_lmlt", len(network.feats)
        else:
            entry, blocks = "run_escanet", len(network.unimix)
        sizes = {"batch": n, "height": h, "width": w, "scale": s, "blocks": blocks}
        self.call(entry, weights=weights, input=pixels, output=output, **sizes)
        return torch.from_numpy(output)

    def call(self, entry: str, **fields: Any) -> None:
        """`fields` are those of `_Job`: contiguous float32 arrays, and sizes."""
        values = {k: v.ctypes.data if isinstance(v, np.ndarray) else v for k, v in fields.items()}
        job = _Job(**values, threads=torch.get_num_threads(), openmp=_openmp())
        if getattr(self.library, entry)(ctypes.byref(job)):
            raise MemoryError(
                f"There is not enough memory for an input of {fields['input'].shape}."
            )


@functools.cache
def _openmp() -> ctypes.c_void_p:
    """The function that runs work on torch's threads, or null where torch does not show it."""
    return ctypes.cast(getattr(ctypes.CDLL(None), "GOMP_parallel", 0), ctypes.c_void_p)


@functools.cache
def runnable() -> dict[str, Kernel]:
    """The builds that were compiled and that this processor can run, slowest first."""
    files = {build: file for build in BUILDS for file in FOLDER.glob(f"{build}.*so")}
    if "generic" not in files:
        return {}
    supported = BUILDS[: ctypes.CDLL(str(files["generic"])).best_build() + 1]
    return {b: Kernel(b, ctypes.CDLL(str(files[b]))) for b in supported if b in files}


def chosen() -> Kernel | None:
    """The fastest build, or the one that LMLT_ARCH_KERNEL names."""
    choices: dict[str, Kernel | None] = {"off": None, **runnable()}
    name = os.environ.get("LMLT_ARCH_KERNEL") or list(choices)[-1]
    if name not in choices:
        raise UserError(f"LMLT_ARCH_KERNEL={name} cannot run here. {nearest(name, choices)}")
    return choices[name]


def covers(network: Any) -> bool:
    published = network.variant == type(network.variant)()
    return published and (
        isinstance(network, LMLT) or (network.layout == "split" and network.layer_norm)
    )


_cache: WeakKeyDictionary[Any, tuple[bool, list[bytes], Array]] = WeakKeyDictionary()


def _packed(network: Any, bfloat16: bool) -> Array:
    # Compared by content: writes through `.data`, like BasicSR's EMA, leave no other trace.
    content = [parameter.detach().numpy().tobytes() for parameter in network.parameters()]
    entry = _cache.get(network)
    if entry is None or entry[:2] != (bfloat16, content):
        entry = _cache[network] = (bfloat16, content, pack(network, bfloat16))
    return entry[2]
