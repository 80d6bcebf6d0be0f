"""Packs the quick GPU test for a machine that has Python, torch and torchvision, but no network.

That machine needs this one's operating system and kind of processor. Nothing is installed on it.
"""

import argparse
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lmlt_arch.common.files import atomic

REPOSITORY = Path(__file__).resolve().parent.parent
NAME = "gpu-bundle"
# The machine's own torch stays. BasicSR's tb-nightly would overwrite the files of tensorboard.
LEFT_OUT = {"torch", "torchvision", "triton", "tb-nightly"}
REPLACED = {"opencv-python": "opencv-python-headless"}  # a server has no libGL
USE_THAT_PYTHON = "Build the bundle in an installation with that version of Python."


def requirements(python: str) -> dict[str, str]:
    """Returns what this package needs under that Python, with the versions that are installed."""
    markers = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    versions: dict[str, str] = {}
    waiting = ["lmlt-arch"]
    while waiting:
        for text in metadata.requires(waiting.pop()) or ():
            requirement = Requirement(text)
            name = canonicalize_name(requirement.name)
            applies = requirement.marker is None or requirement.marker.evaluate(markers)
            if applies and name not in (*versions, *LEFT_OUT):
                versions[name] = metadata.version(name)
                waiting.append(name)
    return versions


def names_in(listing: Path) -> set[str]:
    """Reads the output of `pip freeze` or `pip list`."""
    lines = listing.read_text(encoding="utf-8-sig")
    return set(map(canonicalize_name, re.findall(r"(?m)^[\w.-]+", lines)))


def fetch(versions: dict[str, str], python: str, folder: Path) -> None:
    pins = [f"{REPLACED.get(name, name)}=={version}" for name, version in versions.items()]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    command += ["--only-binary=:all:", f"--python-version={python}", f"--target={folder}"]
    if pins and subprocess.call([*command, *pins]):
        sys.exit(f"Not every package has a wheel for Python {python}. {USE_THAT_PYTHON}")


def copy_sources(folder: Path) -> None:
    """Copies what has no wheel. The CPU kernel stays behind, since it is built for this Python."""
    ignored = shutil.ignore_patterns("__pycache__", "*.so")
    basicsr = Path(str(metadata.distribution("basicsr").locate_file("basicsr")))
    for package in (REPOSITORY / "lmlt_arch", basicsr):
        shutil.copytree(package, folder / package.name, ignore=ignored)
    for script in ("gpu_test.py", "gpu_figures.py"):
        shutil.copy(REPOSITORY / "tools" / script, folder)
    version = metadata.version("lmlt-arch")  # the command line looks it up there
    record = folder / f"lmlt_arch-{version}.dist-info" / "METADATA"
    record.parent.mkdir()
    record.write_text(f"Metadata-Version: 2.1\nName: lmlt-arch\nVersion: {version}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python",
        default=sysconfig.get_python_version(),
        help="that machine's version of Python (default: %(default)s)",
    )
    parser.add_argument(
        "--has", type=Path, metavar="FILE", help="its `pip freeze`: those packages are left out"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path(f"dist/{NAME}.tar.gz"))
    arguments = parser.parse_args()
    present = names_in(arguments.has) if arguments.has else set()
    try:
        versions = requirements(arguments.python)
    except metadata.PackageNotFoundError as error:
        sys.exit(f"Python {arguments.python} also needs {error.name}. {USE_THAT_PYTHON}")
    wanted = {
        name: version
        for name, version in versions.items()
        if name != "basicsr" and not present & {name, REPLACED.get(name)}
    }
    with tempfile.TemporaryDirectory() as folder:
        fetch(wanted, arguments.python, Path(folder))
        copy_sources(Path(folder))
        with atomic(arguments.output) as file, tarfile.open(file, "w:gz", compresslevel=6) as tar:
            tar.add(folder, NAME)
    print(
        f"Wrote {arguments.output} ({arguments.output.stat().st_size / 1e6:.0f} MB). "
        f"On the machine with the GPU, run:\n"
        f"  tar xf {arguments.output.name} && python {NAME}/gpu_test.py --quick"
    )


if __name__ == "__main__":
    main()
