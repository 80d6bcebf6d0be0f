"""Runs every GPU test and benchmark within 25 minutes, and writes results/gpu-report.md."""

import argparse
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import skimage.data
import torch
from PIL import Image

from lmlt_arch.analysis.bench.tables import machine
from lmlt_arch.engine.devices import why_no_gpu

REPOSITORY = Path(__file__).resolve().parent.parent
REPORT = Path("results/gpu-report.md")
SECONDS = 1500  # what is still running then is stopped, and reported as unfinished


class Part(NamedTuple):
    title: str
    command: str  # after `python -m`
    environment: dict[str, str] = {}


def parts(device: torch.device) -> list[Part]:
    """Lists the parts, with the most telling first. On the CPU they are cut down to a dry run."""
    on_gpu = device.type == "cuda"
    gpus = os.environ.get(
        "CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))
    )
    tests = (
        f"pytest {shlex.quote(str(REPOSITORY / 'tests'))} -m gpu -q --tb=short -p no:cacheprovider"
    )
    tests += f" -n {min(os.cpu_count() or 1, 4)}" if importlib.util.find_spec("xdist") else ""
    inference = "lmlt_arch bench --against plain"
    inference += " --rounds 15" if on_gpu else " --size 64x64 --model LMLT_Tiny_x4 ESCANet_Base_x4"
    large, forced = "options/train_LMLT_Large_x2.yml", "--force_yml datasets:val=~"
    training = f"lmlt_arch bench --train -opt {large} {forced} train:compile=auto train:kernel=auto"
    if not on_gpu:
        training += " datasets:train:batch_size_per_gpu=1 network_g:n_blocks=1"
    return [
        Part("Tests", tests, {"LMLT_ARCH_TEST_GPUS": gpus if on_gpu else ""}),
        Part("Inference in float16", f"{inference} --precision float16"),
        Part("Inference in float32", f"{inference} --no-memory"),
        Part("Inference without kernels", f"{inference} --no-memory", {"LMLT_ARCH_KERNEL": "off"}),
        Part("Training: option files", "lmlt_arch init ."),
        Part("Training: data", "lmlt_arch prepare photos --out datasets/DIV2K --scale 2 --lmdb"),
        Part("Training LMLT-Large by default", f"{training} train:precision=float32"),
        Part("Training LMLT-Large in bfloat16", f"{training} train:precision=bfloat16"),
        Part("Training: the loader", f"lmlt_arch bench --loader {large} {forced}"),
    ]


def attempt(part: Part, folder: Path, seconds: float) -> tuple[str, str]:
    """Runs one part, and returns how it ended and what it printed."""
    if seconds <= 0:
        return "not started, for lack of time", ""
    command = [sys.executable, "-u", "-m", *shlex.split(part.command)]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        start = time.monotonic()
        run = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"TQDM_DISABLE": "1"} | part.environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            ending = "FAILED" if run.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            ending = "stopped unfinished"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
            run.wait()
        output.seek(0)
        return f"{ending} in {time.monotonic() - start:.0f} s", output.read().strip()


def write_report(heading: str, work: list[Part], folder: Path, seconds: float) -> bool:
    deadline, sections, passed = time.monotonic() + seconds, [f"# {heading}"], True
    REPORT.parent.mkdir(exist_ok=True)
    for part in work:
        ending, printed = attempt(part, folder, deadline - time.monotonic())
        passed &= ending.startswith("passed")
        print(f"{part.title}: {ending}", flush=True)
        settings = "".join(f"{key}={value} " for key, value in part.environment.items())
        shown = f"$ {settings}python -m {part.command}\n{printed}"
        sections.append(f"## {part.title}: {ending}\n\n```\n{shown}\n```")
        REPORT.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, at small sizes")
    parser.add_argument("--only", default="", metavar="WORD", help="the parts with it in the title")
    arguments = parser.parse_args()
    on_cpu_only = arguments.rehearse
    if on_cpu_only:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        sys.exit(f"This needs a GPU: {why_no_gpu() or 'this machine shows none'}.")
    device = torch.device("cpu" if on_cpu_only else "cuda")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "photos").mkdir()
        for name in ("astronaut", "chelsea", "coffee", "rocket"):
            photo = Image.fromarray(getattr(skimage.data, name)())
            photo.resize((2040, 1356)).save(Path(folder, "photos", f"{name}.png"), compress_level=1)
        heading = f"A dry run without a GPU: {machine(device)}" if on_cpu_only else machine(device)
        wanted = [part for part in parts(device) if arguments.only in part.title]
        passed = write_report(heading, wanted, Path(folder), SECONDS)
    print(f"Wrote {REPORT}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
