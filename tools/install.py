"""Installs this checkout into the running Python, in the order that BasicSR 1.4.2 needs.

Usage: python tools/install.py [EXTRA ...]
"""

import os
import subprocess
import sys
from pathlib import Path

TOOLS = Path(__file__).resolve().parent


def pip(*arguments: str, **environment: str) -> None:
    print("pip install", *arguments, flush=True)
    command = [sys.executable, "-m", "pip", "install", "--quiet", *arguments]
    status = subprocess.call(command, env=os.environ | environment)
    if status:
        sys.exit(status)


def main(extras: list[str]) -> None:
    pip("--upgrade", "pip")
    pip("torch>=2.6", "torchvision", "numpy", "cython", "setuptools>=77,<81", "wheel")
    # An isolated build would fetch a second torch, several GB, to make a wheel of 215 KB.
    shim = {"PYTHONPATH": str(TOOLS / "python313")} if sys.version_info >= (3, 13) else {}
    pip("--no-build-isolation", "basicsr==1.4.2", **shim)
    pip("tensorboard")  # after BasicSR's tb-nightly: they share files, and the last one wins
    pip("--editable", f"{TOOLS.parent}[{','.join(extras)}]" if extras else str(TOOLS.parent))
    if "dev" in extras:  # a real host for the fork tests, without its face-restoration stack
        pip("--no-deps", "realesrgan==0.3.0")


if __name__ == "__main__":
    main(sys.argv[1:])
