"""Builds the fused CPU kernel. Everything else is declared in pyproject.toml."""

import platform
from glob import glob

from setuptools import Extension, setup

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
            sources=["lmlt_arch/engine/cpu/kernel/kernel.cpp"],
            depends=sorted(glob("lmlt_arch/engine/cpu/kernel/*.h")),
            extra_compile_args=COMMON + flags,
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,  # without a compiler, the PyTorch path serves
        )
        for name, flags in BUILDS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
