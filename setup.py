"""Builds the fused CPU kernel. Everything else is declared in pyproject.toml."""

import platform
import zlib
from pathlib import Path

from setuptools import Extension, setup

KERNEL = Path("lmlt_arch/engine/cpu/kernel")
SOURCES = sorted([*KERNEL.glob("*.h"), *KERNEL.glob("*.cpp")])
# native.py works out the same, and refuses a library that was built from other sources.
VERSION = zlib.crc32(b"".join(source.read_bytes() for source in SOURCES))

COMMON = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno"]
COMMON += ["-fvisibility=hidden", "-pthread"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"]
BUILDS = {"generic": []}
if platform.machine() == "x86_64":
    BUILDS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}

setup(
    ext_modules=[
        Extension(
            f"lmlt_arch.engine.cpu.kernel.{name}",
            sources=[(KERNEL / "kernel.cpp").as_posix()],
            depends=[source.as_posix() for source in SOURCES],
            define_macros=[("KERNEL_VERSION", f"{VERSION}u")],
            extra_compile_args=COMMON + flags,
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,  # without a compiler, the PyTorch path serves
        )
        for name, flags in BUILDS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
