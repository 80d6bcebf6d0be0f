"""Trains a small LMLT on the photos that come with scikit-image, and tests it on two others."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import skimage
from tqdm import tqdm

PHOTOS = Path(skimage.__file__).parent / "data"
TRAINING = [
    "motorcycle_left.png",
    "rocket.jpg",
    "ihc.png",
    "chelsea.png",
    "camera.png",
    "coins.png",
]
TRAINING += ["brick.png", "page.png"]
HELD_OUT = ["astronaut.png", "coffee.png"]
DATA = "datasets/demo"
ITERATIONS = 1200
WEIGHTS = "experiments/demo/models/net_g_latest.pth"
IMAGE = "results/demo/comparison.png"
LOG = Path("results/demo.log")
BASICSR = [sys.executable, "-m", "lmlt_arch"]


def basicsr(title: str, *arguments: object, iterations: int = 0) -> None:
    """Runs one command, with all that it prints going to the log."""
    words = [str(argument) for argument in arguments]
    print(title, flush=True)
    with (
        LOG.open("ab", buffering=0) as log,
        subprocess.Popen(
            [*BASICSR, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as run,
        tqdm(total=iterations, unit="it", leave=False, disable=None if iterations else True) as bar,
    ):
        log.write(f"\n$ basicsr {shlex.join(words)}\n".encode())
        for line in run.stdout or ():
            log.write(line)
            step = re.search(rb"iter: *([\d,]+), lr", line)
            if step:
                bar.update(int(step[1].replace(b",", b"")) - bar.n)
            score = re.search(rb"# psnr: ([\d.]+)", line)
            if iterations and score:
                bar.write(f"  {float(score[1]):.2f} dB")
                sys.stdout.flush()
    if run.returncode:
        ending = LOG.read_text(errors="replace").splitlines()[-10:]
        sys.exit("\n".join([*ending, f"That failed. The whole log is {LOG}."]))


def held_out(key: str) -> list[str]:
    return [
        f"datasets:{key}:name=HeldOut",
        f"datasets:{key}:dataroot_gt={DATA}/test/HR",
        f"datasets:{key}:dataroot_lq={DATA}/test/LR_bicubic/X2",
    ]


def bicubic_psnr() -> float:
    from lmlt_arch.data.bicubic import bicubic_upscale, downscale, trim
    from lmlt_arch.images.reading import read_image
    from lmlt_arch.metrics.standard import standard_scores

    images = [trim(read_image(PHOTOS / name).rgb(), 2) for name in HELD_OUT]
    scores = [standard_scores(bicubic_upscale(downscale(gt, 2), 2), gt, 2)[0] for gt in images]
    return sum(scores) / len(scores)


def main() -> None:
    LOG.parent.mkdir(exist_ok=True)
    LOG.write_bytes(b"")
    for names, out, flags in ((TRAINING, "train", ["--lmdb"]), (HELD_OUT, "test", [])):
        photos = [PHOTOS / name for name in names]
        target = ["--out", f"{DATA}/{out}", "--scale", 2, "--force", *flags]
        basicsr(f"Preparing {len(photos)} photos to {out} on", "prepare", *photos, *target)

    small = ["--force_yml", "name=demo", "network_g:n_blocks=2"]
    training = [
        f"datasets:train:dataroot_gt={DATA}/train/HR.lmdb",
        f"datasets:train:dataroot_lq={DATA}/train/LR_bicubic_X2.lmdb",
        "datasets:train:name=Photos",
        "datasets:train:batch_size_per_gpu=2",
        "datasets:train:num_worker_per_gpu=0",
        f"train:total_iter={ITERATIONS}",
        f"train:scheduler:periods=[{ITERATIONS}]",
        "train:optim_g:lr=2e-3",
        f"val:val_freq={ITERATIONS // 4}",
        "logger:print_freq=10",
        *held_out("val"),
    ]
    title = f"Training a small LMLT for {ITERATIONS:,} iterations, scored every {ITERATIONS // 4}"
    basicsr(
        title,
        "train",
        "-opt",
        "options/train_LMLT_Tiny_x2.yml",
        *small,
        *training,
        iterations=ITERATIONS,
    )

    testing = [f"path:pretrain_network_g={WEIGHTS}", *(f"datasets:test_{i}=~" for i in range(2, 6))]
    testing += held_out("test_1")
    basicsr("Testing", "test", "-opt", "options/test_LMLT_Tiny_x2.yml", *small, *testing)
    crop = ["--patch", 180, 70, "--patch-size", 80]
    photo = PHOTOS / HELD_OUT[0]
    basicsr("Drawing", "compare", photo, "--weights", WEIGHTS, *crop, "-o", IMAGE, "--force")

    ours = json.loads(Path("results/demo/scores.json").read_bytes())["scores"]["HeldOut"]["psnr"]
    bicubic = bicubic_psnr()
    print(f"\nOn photos it never saw: {ours:.2f} dB, against bicubic's {bicubic:.2f}.")
    print(f"See {IMAGE}. The commands and their output are in {LOG}.")
    if ours <= bicubic:
        sys.exit("The network did not beat bicubic.")


if __name__ == "__main__":
    main()
