"""Trains a small LMLT on the photos that come with scikit-image, and tests it on two others."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import skimage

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
DATA, STEPS = "datasets/demo", 1200
WEIGHTS, PICTURE = "experiments/demo/models/net_g_latest.pth", "results/demo/comparison.png"


def basicsr(*arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ basicsr {shlex.join(words)}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "lmlt_arch", *words]):
        sys.exit(status)


def held_out(key: str) -> list[str]:
    return [
        f"datasets:{key}:name=HeldOut",
        f"datasets:{key}:dataroot_gt={DATA}/test/HR",
        f"datasets:{key}:dataroot_lq={DATA}/test/LR_bicubic/X2",
    ]


def bicubic_psnr() -> float:
    from lmlt_arch.data.bicubic import downscale, enlarge, trim
    from lmlt_arch.images.reading import read_picture
    from lmlt_arch.plugin.scores import standard_scores

    truths = [trim(read_picture(PHOTOS / name).rgb(), 2) for name in HELD_OUT]
    return sum(standard_scores(enlarge(downscale(t, 2), 2), t, 2)[0] for t in truths) / len(truths)


def main() -> None:
    for names, out, flags in ((TRAINING, "train", ["--lmdb"]), (HELD_OUT, "test", [])):
        photos = [PHOTOS / name for name in names]
        basicsr("prepare", *photos, "--out", f"{DATA}/{out}", "--scale", 2, "--force", *flags)

    small = ["--force_yml", "name=demo", "network_g:n_blocks=2"]
    training = [
        f"datasets:train:dataroot_gt={DATA}/train/HR.lmdb",
        f"datasets:train:dataroot_lq={DATA}/train/LR_bicubic_X2.lmdb",
        "datasets:train:name=Photos",
        "datasets:train:batch_size_per_gpu=2",
        "datasets:train:num_worker_per_gpu=0",
        f"train:total_iter={STEPS}",
        f"train:scheduler:periods=[{STEPS}]",
        "train:optim_g:lr=2e-3",
        f"val:val_freq={STEPS // 4}",
    ]
    basicsr("train", "-opt", "options/train_LMLT_Tiny_x2.yml", *small, *training, *held_out("val"))

    testing = [f"path:pretrain_network_g={WEIGHTS}", *(f"datasets:test_{i}=~" for i in range(2, 6))]
    basicsr("test", "-opt", "options/test_LMLT_Tiny_x2.yml", *small, *testing, *held_out("test_1"))
    crop = ["--patch", 180, 70, "--patch-size", 80]
    basicsr("compare", PHOTOS / HELD_OUT[0], "--weights", WEIGHTS, *crop, "-o", PICTURE)

    ours = json.loads(Path("results/demo/scores.json").read_bytes())["scores"]["HeldOut"]["psnr"]
    bicubic = bicubic_psnr()
    print(
        f"\nOn photos it never saw: {ours:.2f} dB, against bicubic's {bicubic:.2f}. See {PICTURE}"
    )
    if ours <= bicubic:
        sys.exit("The network did not beat bicubic.")


if __name__ == "__main__":
    main()
