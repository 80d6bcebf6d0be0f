"""From the stored pixels to the batch that a step gets."""

import random
import shutil
import subprocess
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from basicsr.data.transforms import augment, paired_random_crop
from forked import Forked
from helpers import (
    logged_steps,
    pairs,
    save_image,
    saved,
    train_file,
    weight_gap,
)

from lmlt_arch.data.paired_dataset import PairedDataset
from lmlt_arch.training import Request, between_iterations
from lmlt_arch.training.loader import _loader, training_batches
from lmlt_arch.training.plan import planned
from lmlt_arch.training.sampler import IterationSampler

CPU = torch.device("cpu")


def plan_for(root, lmdb=True, scale=2, **changes):
    section = {f"datasets__train__{k}": v for k, v in pairs(root, scale=scale, lmdb=lmdb).items()}
    section |= {f"datasets__train__{key}": value for key, value in changes.items()}
    sizes = {"scale": scale, "network_g__upscaling_factor": scale, "datasets__val": None}
    with planned(Request(Path(train_file(root, steps=100, **section, **sizes)))) as plan:
        return plan


def sampler_for(plan, iterations):
    return IterationSampler(len(plan.datasets["train"]), plan.batch, 0, 1, plan.seed, iterations)


def drawn(plan, steps, device=CPU):
    with training_batches(plan, range(steps), device) as batches:
        return list(batches)


def as_basicsr_cuts(dataset, index, seed):
    big, small = dataset.paths[index]
    gt = dataset.reader.read(big).rgb()
    lq = dataset.lq_reader.read(small).rgb()
    gt = gt[: len(lq) * dataset.scale, : lq.shape[1] * dataset.scale]
    random.seed(seed)
    crops = paired_random_crop(gt, lq, dataset.opt["gt_size"], dataset.scale)
    floats = [crop.astype(np.float32) / np.iinfo(crop.dtype).max for crop in crops]
    patches = augment(floats, dataset.opt["use_hflip"], dataset.opt["use_rot"])
    return [patch.transpose(2, 0, 1) for patch in patches]


@pytest.fixture
def own(basicsr):
    """Pairs of 8 and 16 bits, as folders and in the fast form."""
    chance = np.random.default_rng(0)
    for index, kind in enumerate([np.uint8, np.uint16, np.uint8, np.uint8]):
        h, w = chance.integers(20, 40, 2)
        for name, shape in (
            (f"HR/{index}", (2 * h + 1, 2 * w)),
            (f"LR_bicubic/X2/{index}x2", (h, w)),
        ):
            Path("own", name).parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(
                f"own/{name}.png", chance.integers(0, np.iinfo(kind).max, (*shape, 3), kind)
            )
    basicsr("prepare", "own/HR", "--inputs", "own/LR_bicubic/X2", "--out", "own")
    return Path("own")


@pytest.mark.parametrize("lmdb", [False, True])
@pytest.mark.parametrize(
    ("workers", "flips", "turns"), [(0, 1, 1), (2, 1, 1), (0, 0, 1), (0, 1, 0)]
)
def test_batches_are_basicsrs_bit_for_bit(lmdb, workers, flips, turns, own, device):
    settings = {"use_hflip": bool(flips), "use_rot": bool(turns), "num_worker_per_gpu": workers}
    plan = plan_for(own, lmdb, **settings)
    draws = iter(sampler_for(plan, range(12)))
    for batch in drawn(plan, 12, device):
        assert batch["gt"].is_contiguous() and batch["gt"].device == device
        for gt, lq in zip(batch["gt"].cpu(), batch["lq"].cpu(), strict=True):
            right = as_basicsr_cuts(plan.datasets["train"], *next(draws))
            assert np.array_equal(gt, right[0]) and np.array_equal(lq, right[1])


def test_they_travel_as_bytes_and_normalized_ones_arrive_normalized(data):
    plan = plan_for(data, num_worker_per_gpu=1)
    travelling = next(iter(_loader(plan, sampler_for(plan, range(1)), {})))
    assert travelling["gt"].stored.dtype == travelling["lq"].stored.dtype == torch.uint8
    (normalized,) = drawn(plan_for(data, num_worker_per_gpu=1, mean=[0.5], std=[0.25]), 1)
    assert torch.equal(normalized["gt"], (drawn(plan, 1)[0]["gt"] - 0.5) / 0.25)


def test_a_python_without_memfd_create_gets_the_same_batches(data, monkeypatch):
    plan = plan_for(data, num_worker_per_gpu=1)
    usual = drawn(plan, 3)
    monkeypatch.delattr("os.memfd_create", raising=False)
    for batch, right in zip(drawn(plan, 3), usual, strict=True):
        assert torch.equal(batch["gt"], right["gt"]) and torch.equal(batch["lq"], right["lq"])


def test_every_part_of_every_photo_is_about_as_likely(basicsr):
    sizes = [(480, 960), (480, 480)]
    for index, (h, w) in enumerate(sizes):
        rows, columns = np.mgrid[:h, :w] // 60
        cells = np.dstack([rows, columns, np.full((h, w), index)]).astype(np.uint8)
        save_image(cells, f"in/{index}.png")
    basicsr("prepare", "in", "--out", ".", "--lmdb", "--scale", 2)
    plan = plan_for(Path(), gt_size=8, batch_size_per_gpu=400, dataset_enlarge_ratio=99)
    centres = torch.cat([batch["gt"][:, :, 4, 4] for batch in drawn(plan, 100)])
    cells, counts = (centres * 255).round().unique(dim=0, return_counts=True)
    assert len(cells) == 8 * 16 + 8 * 8
    assert 0.7 < counts.min() / counts.float().mean() < counts.max() / counts.float().mean() < 1.3


SMALL_SHM = """
import ctypes, os
libc = ctypes.CDLL(None)
assert libc.unshare(0x20000) == 0 and os.system(
    "mount --make-rprivate / && mount -t tmpfs -o size=256k none /dev/shm") == 0
"""


@pytest.mark.parametrize("mean", [None, [0.5]], ids=["integers", "floats"])
def test_a_batch_larger_than_dev_shm_arrives(mean, data):
    if not shutil.which("unshare") or subprocess.call(["unshare", "-m", "true"]):
        pytest.skip("mounting a small /dev/shm needs privileges")
    large = {"batch_size_per_gpu": 128, "dataset_enlarge_ratio": 99, "num_worker_per_gpu": 2}
    large = {f"datasets__train__{key}": value for key, value in (large | {"mean": mean}).items()}
    with Forked("train", "-opt", train_file(data, steps=2, **large), prelude=SMALL_SHM) as run:
        assert logged_steps(run.finish()) == [1, 2] and run.returncode == 0, run.text


def test_the_log_says_when_a_run_waits_and_its_advice_works(data, basicsr, monkeypatch):
    folders = {f"datasets__train__{key}": value for key, value in pairs(data).items()}
    file = train_file(data, val__val_freq=99, **folders)
    read = PairedDataset.__getitem__
    monkeypatch.setattr(between_iterations, "FIRST_WAIT", 0.3)
    with monkeypatch.context() as patch:
        patch.setattr(PairedDataset, "__getitem__", lambda *a: time.sleep(0.05) or read(*a))
        patch.setattr(between_iterations, "WAITING_SHARE", 0.001)
        (warning,) = (x for x in basicsr("train", "-opt", file).splitlines() if "for data" in x)
    basicsr(*warning.split("`")[-2].replace("DIR", "fast").split()[1:])
    log = basicsr("train", "-opt", train_file(Path("fast"), name="fast", datasets__val=None))
    assert "for data" not in log and weight_gap(saved(), saved("fast")) == 0
