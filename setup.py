"""Builds the fused CPU kernel. Everything else is declared in pyproject.toml."""

import os
import shlex
import subprocess
import sysconfig
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNEL = Path("lmlt_arch/engine/cpu/kernel")
SOURCES = sorted([*KERNEL.glob("*.h"), *KERNEL.glob("*.cpp")])
# native.py works out the same, and refuses a library that was built from other sources.
VERSION = zlib.crc32(b"".join(source.read_bytes() for source in SOURCES))
PLATFORM = sysconfig.get_platform()  # a cross build names it in _PYTHON_HOST_PLATFORM

COMMON = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno"]
COMMON += ["-fvisibility=hidden", "-pthread", f"-DKERNEL_VERSION={VERSION}u"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"]
BUILDS = {"generic": []}
if PLATFORM.endswith("aarch64"):  # NEON. GCC would load too far ahead, and spill the sums
    BUILDS = {"generic": ["-fno-schedule-insns"]}
if PLATFORM.endswith(("x86_64", "amd64")):
    BUILDS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}


class BuildWithMinGW(build_ext):
    """Visual C++ lacks the vector types. The kernel is a plain DLL, so any compiler will do."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".dll"

    def build_extensions(self) -> None:
        compiler = shlex.split(os.environ.get("CXX", "g++").replace("\\", "/"))
        # GCC on Windows does not align the vectors that it spills (its bug 54412).
        unaligned = [] if "clang" in compiler[0] else ["-Wa,-muse-unaligned-vector-move"]
        for extension in self.extensions:
            library = Path(self.get_ext_fullpath(extension.name))
            library.parent.mkdir(parents=True, exist_ok=True)
            flags = [*extension.extra_compile_args, *unaligned, "-shared", "-static"]
            try:
                subprocess.run([*compiler, *flags, *extension.sources, "-o", library], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                self.warn(f"{library.name} was not built: {error}")


setup(
    ext_modules=[
        Extension(
            f"lmlt_arch.engine.cpu.kernel.{name}",
            sources=[(KERNEL / "kernel.cpp").as_posix()],
            depends=[source.as_posix() for source in SOURCES],
            extra_compile_args=COMMON + flags,
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,  # without a compiler, the PyTorch path serves
        )
        for name, flags in BUILDS.items()
    ],
    cmdclass={"build_ext": BuildWithMinGW} if PLATFORM.startswith("win") else {},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
