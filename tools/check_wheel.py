"""Fails unless a wheel for this machine holds every build of the CPU kernel, ready to load.

A failed compiler does not stop a build, so a wheel without the kernel would otherwise go unnoticed.
It needs only Python itself.

Usage: python tools/check_wheel.py WHEEL
"""

import ctypes
import platform
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

KERNEL = "lmlt_arch/engine/cpu/kernel"
X86_BUILDS = ("generic", "avx2", "avx512", "avx512_bf16")


def main(wheel: str) -> None:
    builds = X86_BUILDS if platform.machine().lower() in ("x86_64", "amd64") else ("generic",)
    # Windows cannot delete a library that is loaded.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
        kernel = Path(folder, KERNEL)
        libraries = {file.name.partition(".")[0]: file for file in kernel.iterdir()}
        missing = [build for build in builds if build not in libraries]
        if missing:
            sys.exit(f"{wheel} lacks these builds of the CPU kernel: {', '.join(missing)}.")

        # This machine's processor may be too old for the other builds.
        generic = ctypes.CDLL(str(libraries["generic"]))
        generic.kernel_version.restype = ctypes.c_uint32
        sources = sorted([*kernel.glob("*.h"), *kernel.glob("*.cpp")])
        if generic.kernel_version() != zlib.crc32(b"".join(map(Path.read_bytes, sources))):
            sys.exit(f"The CPU kernel in {wheel} was not built from the sources beside it.")
    print(f"{wheel} has the CPU kernel: {', '.join(builds)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
