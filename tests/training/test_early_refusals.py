"""What would fail later, hang or fill the memory is refused at once, with its cause."""

import os
import shutil
import struct
import zlib
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from helpers import (
    checkpoint,
    free_port,
    gap,
    only_on_linux,
    pairs,
    photo,
    pixels_of,
    save_image,
    scoring_file,
    train_file,
)
from models.test_gan import real_esrnet

import lmlt_arch
from lmlt_arch.config.components import look_up
from lmlt_arch.training import job


def test_a_real_esrgan_set_is_checked_file_by_file(data, basicsr):
    check = ("check", "-opt", real_esrnet(data, 1))
    Path("list.txt").write_text(
        "\ufeff# photos\r\n0.png\r\n\r\n1.png  # sharp\r\n", "utf-8", newline=""
    )
    assert "Photos, 2 images" in basicsr(*check)
    Path("list.txt").write_text("0.png\n" * 20 + "gone.png\n")
    text = basicsr.refuses(*check)
    assert "no such file" in text and "gone.png" in text


def test_a_paired_real_esrgan_set_is_checked_and_split(data, basicsr):
    shutil.copytree(data, "data")
    Path("list.txt").write_text("".join(f"{i}.png, {i}x2.png\n" for i in (0, 2, 4)))
    kind = {"type": "RealESRGANPairedDataset", "meta_info": "list.txt", "gt_size": 32}
    kind |= {"batch_size": 1, "num_worker_per_gpu": 0}
    check = ("check", "-opt", train_file(data, datasets__train=pairs(Path("data")) | kind))
    assert "Photos, 3 images" in basicsr(*check)
    save_image(photo(20, 30), "data/LR_bicubic/X2/4x2.png")
    assert "4x2.png is 30x20" in basicsr.refuses(*check)
    Path("list.txt").write_text("0.png\n2.png")
    basicsr("prepare", data / "photos", "--out", "tiles", "--scale", 2, "--tiles")
    file = train_file(data, datasets__train=pairs(Path("tiles"), lmdb=True) | kind)
    assert "Photos, 2 images" in basicsr("check", "-opt", file)


def test_a_workers_error_keeps_its_cause(data, basicsr):
    shutil.copytree(data / "HR", "HR")
    for file in Path("HR").iterdir():
        file.write_bytes(file.read_bytes()[:60] + file.read_bytes()[-12:])
    forced = ("datasets:train:dataroot_gt=HR", "datasets:train:num_worker_per_gpu=1")
    text = basicsr.refuses("check", "-opt", real_esrnet(data, 1), "--force_yml", *forced)
    assert "training sample HR/" in text and "'NoneType' object has no attribute" in text


def test_validation_pads_as_upscale_does(data, basicsr):
    from basicsr.archs import build_network

    network = {"type": "RRDBNet", "num_in_ch": 3, "num_out_ch": 3, "scale": 2}
    network |= {"num_feat": 4, "num_block": 1, "num_grow_ch": 2}
    weights = checkpoint(build_network(dict(network)))
    file = scoring_file(data, weights, network_g=network, val__save_img=True)
    basicsr("test", "-opt", file)
    small = data / "LR_bicubic/X2/2x2.png"
    basicsr("upscale", small, "-o", "a.png", "-opt", file)
    assert len(pixels_of(small)) % 2 == 1
    assert (
        gap(pixels_of("a.png") / 1, pixels_of("results/run/visualization/Held/2x2_run.png") / 1)
        <= 1
    )


@only_on_linux("Slurm runs on Linux")
def test_an_interactive_slurm_shell_does_not_wait(data, basicsr, monkeypatch):
    shell = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "MASTER_ADDR": "127.0.0.1"}
    monkeypatch.setattr(os, "environ", os.environ | shell | {"MASTER_PORT": str(free_port())})
    monkeypatch.setattr(job, "START", timedelta(seconds=0.2))
    file = train_file(data, steps=1)
    assert "ready to train" in basicsr("check", "-opt", file)
    text = basicsr.refuses("train", "-opt", file)
    assert "Waiting for all 4" in text and "did not meet" in text and "--launcher none" in text
    del os.environ["LOCAL_RANK"]  # which that attempt has set
    monkeypatch.setattr(os, "isatty", lambda descriptor: descriptor == 0)
    basicsr("train", "-opt", file)


def test_a_checkpoints_shapes_cannot_pass_the_limit():
    state = lmlt_arch.LMLT(8, 1).state_dict()
    for width, last in ((4000, 4000), (10**8, 8)):
        huge = {"to_feat.weight": torch.zeros(1).expand(width, 3, 3, 3)}
        huge["to_img.0.weight"] = torch.zeros(1).expand(48, last, 3, 3)
        torch.save(state | huge, "huge.pth")
        with pytest.raises(ValueError, match="past the limit"):
            lmlt_arch.load("huge.pth")


def test_prepare_has_a_limit_on_pixels(data, basicsr):
    good = save_image(photo(24, 24), "in/good.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + good[24:29]
    Path("in/huge.png").write_bytes(
        good[:12] + header + struct.pack(">I", zlib.crc32(header)) + good[33:]
    )
    assert "huge.png has 20000x20000" in basicsr.refuses("prepare", "in", "--out", "a")
    assert Path("a/HR/good.png").exists()
    own = (data / "HR", "--inputs", data / "LR_bicubic/X2", "--out", "b", "--max-pixels", 100)
    assert "past the limit of 100" in basicsr.refuses("prepare", *own)


def test_only_a_command_runs_the_workspaces_code_and_says_so_first(custom, basicsr, weights):
    from basicsr.utils.registry import ARCH_REGISTRY

    custom("import sys; print('It runs.', file=sys.stderr); open('ran', 'w').close()")
    torch.save(torch.load(weights) | {"network_g": {"type": "Unknown"}}, "theirs.pth")
    Path("a.yml").write_text("{scale: 2, network_g: {type: Unknown}}")
    for call in (
        lambda: lmlt_arch.load("theirs.pth"),
        lambda: lmlt_arch.load(weights, opt="a.yml"),
        lambda: lmlt_arch.upscale(photo(8, 8), "theirs.pth"),
        lambda: look_up(ARCH_REGISTRY, "Unknown", "type"),
    ):
        with pytest.raises(ValueError, match="Import the module that defines it"):
            call()
    assert not Path("ran").exists()
    text = basicsr.refuses("export", "--weights", "theirs.pth", "-o", "a.safetensors")
    assert text.index(f"importing {Path('custom/mine.py')}") < text.index("It runs.")
