"""Tests and times this package on a GPU, and writes results/gpu-report.md."""

import argparse
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import skimage.data
import torch
from PIL import Image

from lmlt_arch.analysis.bench import GRID
from lmlt_arch.analysis.bench.tables import machine
from lmlt_arch.engine.devices import why_no_gpu

TOOLS = Path(__file__).resolve().parent
TESTS = TOOLS.parent / "tests"
REPORT = Path("results/gpu-report.md")
FULL_MINUTES = 25
QUICK_MINUTES = 5
INFERENCE_SHARE = 0.2  # of the quick form's time, which a slow compiler cannot take from it
GPU_BYTES_PER_CHECK = 6e9  # each process takes some memory that training would like to have


class Part(NamedTuple):
    title: str
    command: str  # after `python -m`
    environment: dict[str, str] = {}


TRAINING_FILES = [
    Part("Training: option files", "lmlt_arch init ."),
    Part("Training: data", "lmlt_arch prepare photos --out datasets/DIV2K --scale 2 --lmdb"),
]
DEFAULT_STEP = Part("Training LMLT-Large by default", "gpu_figures training")


class Report:
    """Runs parts as processes in a folder, and rewrites the report whenever one has ended."""

    def __init__(self, heading: str, folder: Path, seconds: float) -> None:
        self.sections = [f"# {heading}"]
        self.folder = folder
        self.seconds = seconds
        self.start = time.monotonic()
        self.passed = True

    def run(self, part: Part) -> None:
        if time.monotonic() >= self.start + self.seconds:
            return self._add(part, "not started, for lack of time", "")
        with self.started(part) as finish:
            finish(1)

    @contextmanager
    def started(self, part: Part) -> Iterator[Callable[[float], None]]:
        """Yields a function that ends the part's input, and waits until a share of all the time."""
        search_path = os.pathsep.join(filter(None, [str(TOOLS), os.environ.get("PYTHONPATH")]))
        settings = {"TQDM_DISABLE": "1", "PYTHONPATH": search_path} | part.environment
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", *shlex.split(part.command)],
                cwd=self.folder,
                env=os.environ | settings,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

            def finish(share: float) -> None:
                try:
                    process.communicate(
                        timeout=self.start + share * self.seconds - time.monotonic()
                    )
                    ending = "FAILED" if process.returncode else "passed"
                except subprocess.TimeoutExpired:
                    ending = "stopped unfinished"
                output.seek(0)
                self._add(part, ending, output.read().strip())

            try:
                yield finish
            finally:
                _kill_with_children(process)
                process.wait()

    def _add(self, part: Part, ending: str, printed: str) -> None:
        self.passed &= ending == "passed"
        title = f"{part.title}: {ending} ({time.monotonic() - self.start:.0f} s from the start)"
        print(title, flush=True)
        settings = "".join(f"{key}={value} " for key, value in part.environment.items())
        shown = f"$ {settings}python -m {part.command}\n{printed}"
        self.sections.append(f"## {title}\n\n```\n{shown}\n```")
        REPORT.parent.mkdir(exist_ok=True)
        REPORT.write_text("\n\n".join(self.sections) + "\n", encoding="utf-8")


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
        process.kill()
    else:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def full_parts(device: torch.device) -> list[Part]:
    """Lists the parts, with the most telling first. On the CPU they run at small sizes."""
    on_gpu = device.type == "cuda"
    gpus = os.environ.get(
        "CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))
    )
    tests = f"pytest {shlex.quote(str(TESTS))} -m gpu -q --tb=short -p no:cacheprovider"
    tests += f" -n {min(os.cpu_count() or 1, 4)}" if importlib.util.find_spec("xdist") else ""
    inference = "lmlt_arch bench --against plain"
    inference += " --rounds 15" if on_gpu else " --size 64x64 --model LMLT_Tiny_x4 ESCANet_Base_x4"
    loader = "lmlt_arch bench --loader options/train_LMLT_Large_x2.yml --force_yml datasets:val=~"
    return [
        Part("Tests", tests, {"LMLT_ARCH_TEST_GPUS": gpus if on_gpu else ""}),
        Part("Inference in float16", f"{inference} --precision float16"),
        Part("Inference in float32", f"{inference} --no-memory"),
        Part("Inference without kernels", f"{inference} --no-memory", {"LMLT_ARCH_KERNEL": "off"}),
        *TRAINING_FILES,
        DEFAULT_STEP,
        Part("Training LMLT-Large in half precision", "gpu_figures training train:precision=auto"),
        Part("Training: the loader", loader),
    ]


def check_parts(device: torch.device) -> list[Part]:
    """Shares the grid's models out among as many processes as the machine has room for."""
    if device.type == "cuda":
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory
        room = min((os.cpu_count() or 1) // 2, int(gpu_bytes / GPU_BYTES_PER_CHECK))
        processes = min(max(room, 1), len(GRID))
        groups = [GRID[first::processes] for first in range(processes)]
    else:
        groups = [["LMLT_Tiny_x4"], ["ESCANet_Base_x2"]]
    one_thread = {"OMP_NUM_THREADS": "1"}  # idle threads would spin on the compilers' cores
    return [
        Part(f"Results of {', '.join(group)}", f"gpu_figures check {' '.join(group)}", one_thread)
        for group in groups
    ]


def run_quick_form(report: Report, checks: list[Part], training: Part, inference: Part) -> None:
    """Lets all compilers work side by side. Each timing then has the machine to itself."""
    with ExitStack() as running:
        # Training comes last: it times its step when its input ends, and so after the checks.
        finishers = [running.enter_context(report.started(part)) for part in (*checks, training)]
        for finish in finishers:
            finish(1 - INFERENCE_SHARE)
    report.run(inference)


def write_photos(folder: Path) -> None:
    """Writes real photos at the size of DIV2K's."""
    folder.mkdir()
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        photo = Image.fromarray(getattr(skimage.data, name)())
        photo.resize((2040, 1356)).save(folder / f"{name}.png", compress_level=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--quick", action="store_true", help="right results and the main timings")
    form.add_argument("--only", default="", metavar="WORD", help="the parts with it in the title")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, at small sizes")
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"the time limit (default: {FULL_MINUTES}, or {QUICK_MINUTES} with --quick)",
    )
    arguments = parser.parse_args()
    if not (arguments.quick or TESTS.is_dir()):
        sys.exit("A bundle holds only the quick form. Pass --quick.")
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        sys.exit(f"This needs a GPU: {why_no_gpu() or 'this machine shows none'}.")
    device = torch.device("cpu" if arguments.rehearse else "cuda")
    heading = machine(device)
    if arguments.rehearse:
        heading = f"A dry run without a GPU: {heading}"
    minutes = arguments.minutes or (QUICK_MINUTES if arguments.quick else FULL_MINUTES)

    with tempfile.TemporaryDirectory() as folder:
        report = Report(heading, Path(folder), 60 * minutes)
        write_photos(Path(folder, "photos"))
        if arguments.quick:
            for part in TRAINING_FILES:
                report.run(part)
            inference = Part("Inference", "gpu_figures inference")
            run_quick_form(report, check_parts(device), DEFAULT_STEP, inference)
        else:
            for part in full_parts(device):
                if arguments.only in part.title:
                    report.run(part)
    print(f"Wrote {REPORT}.")
    sys.exit(0 if report.passed else 1)


if __name__ == "__main__":
    main()
