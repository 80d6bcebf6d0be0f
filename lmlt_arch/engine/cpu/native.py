"""Finds and calls the fused CPU kernel."""

import ctypes
import functools
import os
import sys
import warnings
import zlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lmlt_arch.common.errors import UserError, suggestion
from lmlt_arch.engine.canvas import NotFinite

BUILDS = ("generic", "avx2", "avx512", "avx512_bf16")  # each needs more of the processor
FOLDER = Path(__file__).with_name("kernel")

_ARRAYS = ("weights", "input", "gradient", "output")
_Poll = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_float)
_OUT_OF_MEMORY = 1
_NOT_FINITE = 5
_REFUSALS = {2: "arrays of the wrong length", 3: "a request of another version"}


class _Request(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_uint32),
        *((name, ctypes.c_void_p) for name in _ARRAYS),
        *((f"{name}_size", ctypes.c_size_t) for name in _ARRAYS),
        *((name, ctypes.c_int) for name in ("batch", "height", "width", "scale")),
        *((name, ctypes.c_int) for name in ("blocks", "threads")),
        ("openmp", ctypes.c_void_p),
        ("interrupted", _Poll),
        ("canvas", ctypes.c_void_p),
        ("canvas_size", ctypes.c_size_t),
        *((name, ctypes.c_int) for name in ("canvas_channels", "canvas_depth")),
    ]


@dataclass(frozen=True)
class Kernel:
    build: str
    library: ctypes.CDLL

    @property
    def has_bfloat16(self) -> bool:
        return self.build == BUILDS[-1]

    def call(self, entry: str, **fields: Any) -> None:
        """Calls an entry point. `fields` are those of `_Request`, and optionally `progress`."""
        progress = fields.pop("progress", None)
        values = dict(fields)
        canvas = fields.get("canvas")
        if canvas is not None:
            if canvas.dtype not in ("uint8", "uint16") or not canvas.flags.c_contiguous:
                raise TypeError("The fused kernel's canvas must be contiguous uint8 or uint16.")
            values |= {"canvas": canvas.ctypes.data, "canvas_size": canvas.nbytes}
            values |= {"canvas_channels": canvas.shape[-1], "canvas_depth": canvas.itemsize}
        for name in fields.keys() & _ARRAYS:
            array = fields[name]
            if array.dtype != "float32" or not array.flags.c_contiguous:
                raise TypeError(f"The fused kernel's {name} must be contiguous float32.")
            values |= {name: array.ctypes.data, f"{name}_size": array.size}
        raised: list[BaseException] = []
        signals = _run_signal_handlers(raised, progress)
        next(signals)
        request = _Request(
            version=version(),
            threads=torch.get_num_threads(),
            openmp=_openmp(),
            interrupted=_Poll(signals.send),
            **values,
        )
        status = getattr(self.library, entry)(ctypes.byref(request))
        if raised:
            raise raised.pop()
        if status == _OUT_OF_MEMORY:
            raise MemoryError(
                f"There is not enough memory for an input of {fields['input'].shape}."
            )
        if status == _NOT_FINITE:
            raise NotFinite
        if status:
            raise RuntimeError(
                f"The fused kernel refused {entry}: {_REFUSALS.get(status, status)}."
            )


def _run_signal_handlers(
    raised: list[BaseException], progress: Callable[[float], None] | None
) -> Generator[int, float, None]:
    """Lets signal handlers run during a call: the kernel resumes this generator now and then.

    A function would not do: its handlers run on entry, before any `try`, and ctypes drops what
    they raise. A generator wakes inside its `try`.
    """
    try:
        while True:
            done = yield 0
            if progress:
                progress(done)
    except GeneratorExit:
        raise
    except BaseException as error:
        raised.append(error)
    while True:
        yield 1


@functools.cache
def version() -> int:
    """Returns a checksum of the kernel's source. setup.py builds the same into each library."""
    sources = sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp")])
    return zlib.crc32(b"".join(source.read_bytes() for source in sources))


@functools.cache
def _openmp() -> ctypes.c_void_p:
    """Returns the function that runs work on torch's threads, or null if torch hides it."""
    if sys.platform == "win32":  # it has no table of all the process's symbols
        return ctypes.c_void_p()
    return ctypes.cast(getattr(ctypes.CDLL(None), "GOMP_parallel", 0), ctypes.c_void_p)


def _open(build: str) -> Kernel | None:
    for file in sorted(FOLDER.glob(f"{build}.dll" if sys.platform == "win32" else f"{build}.*so")):
        library = ctypes.CDLL(str(file))
        if hasattr(library, "kernel_version") and library.kernel_version() % 2**32 == version():
            return Kernel(build, library)
        warnings.warn(
            f"{file} is left from another build, so it is not used. Install lmlt-arch again.",
            stacklevel=1,
        )
    return None


@functools.cache
def runnable() -> dict[str, Kernel]:
    """Returns the builds of this source that this processor can run, slowest first."""
    generic = _open(BUILDS[0])
    if generic is None:
        return {}
    faster = map(_open, BUILDS[1 : generic.library.best_build() + 1])
    return {kernel.build: kernel for kernel in (generic, *faster) if kernel}


def chosen() -> Kernel | None:
    """Returns the fastest build, or the one that LMLT_ARCH_KERNEL names."""
    choices: dict[str, Kernel | None] = {"off": None, **runnable()}
    name = os.environ.get("LMLT_ARCH_KERNEL")
    if not name or name == "triton":  # that one is the GPU's
        name = list(choices)[-1]
    if name not in choices:
        raise UserError(f"LMLT_ARCH_KERNEL={name} cannot run here. {suggestion(name, choices)}")
    return choices[name]
