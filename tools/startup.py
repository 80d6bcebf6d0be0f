"""Times how long `basicsr` takes to start, against a bare `import torch` in the same run."""

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from lmlt_arch.analysis.models import untrained
from lmlt_arch.engine.devices import pick_device
from lmlt_arch.engine.timing import alternate

ROUNDS = 11
BASELINE = "import torch"
STATUS_OF = {
    "--help": 0,
    "--version": 0,
    "train --help": 0,
    "upscale": 2,  # a usage error
    "upscale small.png -o large.png --force --weights net.pth": 0,
}


def run(folder: str, status: int, *command: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(done.stderr)


def main() -> None:
    basicsr = str(Path(sys.executable).with_name("basicsr"))
    with tempfile.TemporaryDirectory() as folder:
        Image.effect_noise((64, 64), 20).convert("RGB").save(Path(folder, "small.png"))
        torch.save(untrained("LMLT_Tiny_x4").network.state_dict(), Path(folder, "net.pth"))
        contenders = {BASELINE: partial(run, folder, 0, sys.executable, "-c", BASELINE)}
        for words, status in STATUS_OF.items():
            contenders[f"basicsr {words}"] = partial(run, folder, status, basicsr, *words.split())
        medians = {
            k: statistics.median(v)
            for k, v in alternate(contenders, ROUNDS, pick_device("cpu")).items()
        }
    for name, seconds in medians.items():
        print(f"{seconds:6.2f} s {seconds / medians[BASELINE]:6.2f}x  {name}")


if __name__ == "__main__":
    main()
