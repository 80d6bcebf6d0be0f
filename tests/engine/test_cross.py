"""The kernel as setup.py builds it for other machines, run under their emulators."""

import os
import platform
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import driving
import pytest
from helpers import REPOSITORY, process

from lmlt_arch.engine.cpu import native

pytestmark = pytest.mark.slow
ARM = "aarch64-linux-gnu-g++"
MINGW = "x86_64-w64-mingw32-g++-posix"


def build(host, compiler):
    """The libraries, by the name of their build."""
    settings = {"_PYTHON_HOST_PLATFORM": host, "CC": compiler, "CXX": compiler, "CXXFLAGS": ""}
    settings |= dict.fromkeys(("LDSHARED", "LDCXXSHARED"), f"{compiler} -shared")
    places = ["--build-lib", Path.cwd(), "--build-temp", Path("objects").absolute()]
    command = [sys.executable, "setup.py", "build_ext", *places]
    process(*command, cwd=REPOSITORY, env=os.environ | settings)
    return {file.name.partition(".")[0]: file for file in Path("lmlt_arch").rglob("*.*")}


def hold_to_the_plain_networks(library, compiler, emulator, environment, monkeypatch):
    local = shutil.copy(library, ".")
    flags = ["-std=c++17", "-DAGAINST_LIBRARY", f"-DKERNEL_VERSION={native.version()}u"]
    flags += ["-static"] if compiler == MINGW else []
    source = REPOSITORY / "tests" / "kernel_driver.cpp"
    process(compiler, *flags, source, local, "-o", "driver.exe")
    chance = random.Random(7)
    called = set()

    def call_the_driver(_, entry, **fields):
        command = [*emulator, "./driver.exe"]
        threads = chance.randint(1, 3)
        done = driving.drive(command, environment, entry, threads, "own", "go", **fields)
        assert done.returncode == 0, done.stderr[:3000]
        called.add(entry)

    monkeypatch.setattr(native.Kernel, "call", call_the_driver)
    driving.hold_to_the_plain_networks(chance)
    assert len(called) == 6


def innermost_loops(listing):
    """The instructions from each backward branch's target to it, where no other branch lies."""
    code = {int(at, 16): text for at, text in re.findall(r"(?m)^ +([0-9a-f]+):\t(.*)", listing)}
    for end, text in code.items():
        branch = re.match(r"(?:b\.\w+|cbn?z)\t.*?([0-9a-f]+) <", text)
        if branch:
            body = [code.get(at, "b\t") for at in range(int(branch[1], 16), end, 4)]
            if body and not any(re.match(r"(b|bl|b\.\w+|[ct]bn?z)\t", each) for each in body):
                yield body


def test_arm(programs, monkeypatch):
    programs(ARM, "qemu-aarch64")
    ((name, library),) = build("linux-aarch64", ARM).items()
    assert name == "generic"
    listing = process("aarch64-linux-gnu-objdump", "-dC", "--no-show-raw-insn", library)
    for function in (r"multiply_rows<\d+, 1, false>", "Winograd::apply", "attend"):
        parts = [part for part in listing.split("\n\n") if re.match(f".*{function}", part)]
        loops = ["\n".join(loop) for part in parts for loop in innermost_loops(part)]
        # Twelve rows of two vectors, with no other arithmetic and no sum on the stack.
        products = [loop for loop in loops if len(re.findall(r"fmla\tv\d+\.4s", loop)) == 24]
        assert products, function
        assert not re.search(r"fmadd|fmul|fadd|st[rp]\t|\t[qsd]\d.*\[sp", "\n".join(products))

    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    hold_to_the_plain_networks(library, ARM, qemu, os.environ, monkeypatch)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Wine runs x86-64 code as it is")
def test_windows(programs, monkeypatch):
    programs(MINGW, "wine")
    libraries = build("win-amd64", MINGW)
    assert sorted(file.name for file in libraries.values()) == sorted(
        f"{name}.dll" for name in native.BUILDS
    )
    needs = process("x86_64-w64-mingw32-objdump", "-p", *libraries.values())
    assert set(re.findall(r"DLL Name: (\S+)", needs)) == {"KERNEL32.dll", "msvcrt.dll"}
    wine = os.environ | {"WINEPREFIX": str(Path("wine").absolute()), "WINEDEBUG": "-all"}
    Path("wine").mkdir()
    quiet = {"env": wine, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(["wineserver", "--persistent"], check=True, **quiet)
    try:
        subprocess.run(["wine", "wineboot"], check=True, **quiet)  # its services would hold a pipe
        for name in native.runnable():
            hold_to_the_plain_networks(libraries[name], MINGW, ["wine"], wine, monkeypatch)
    finally:
        subprocess.run(["wineserver", "--kill"], **quiet)
        shutil.rmtree("wine", ignore_errors=True)
