"""The weights that come with the package."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    REPOSITORY,
    checkpoint,
    gap,
    logged,
    photo,
    pixels_of,
    random_resnet,
    save_image,
    scores_of,
)
from PIL import Image

import lmlt_arch
from lmlt_arch.weights.names import WEIGHTS_FOLDER

OPTIONS = REPOSITORY / "options"


@pytest.fixture
def published(published_weights, benchmarks):
    """A workspace after `basicsr download`."""
    shutil.copytree(published_weights, WEIGHTS_FOLDER)
    shutil.copytree(benchmarks, "datasets/benchmark")


def test_upscale_needs_no_weights(basicsr):
    file = save_image(photo(20, 30), "photo.jpg")
    Path("LMLT_Tiny_sharp_x4").mkdir()  # as in results/
    for scale, flags in ((4, ()), (2, ("--scale", 2))):
        assert f"LMLT_Tiny_sharp_x{scale}" in basicsr(
            "upscale", file, "-o", "large.png", "--force", *flags
        )
        expected = lmlt_arch.upscale(Image.open(file), f"LMLT_Tiny_sharp_x{scale}")
        assert np.array_equal(pixels_of("large.png"), expected)
    assert lmlt_arch.upscale(Image.open(file)).size == (120, 80) and not Path("cache").exists()
    assert "2 or 4" in basicsr.refuses("upscale", file, "-o", "x.png", "--scale", 3)
    other = ("--weights", checkpoint(lmlt_arch.LMLT(8, 1)), "--scale", 2)
    assert "upscales by 4" in basicsr.refuses("upscale", file, "-o", "x.png", *other)


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "least"), [(2, 37.95), (4, 32.30)])
def test_escanets_adapted_scales(scale, least, published, basicsr):
    name = f"ESCANet_Base_x{scale}"
    only_set5 = ("--force_yml", "datasets:test_2=~")
    text = basicsr("test", "-opt", OPTIONS / f"test_{name}.yml", *only_set5)
    assert scores_of(name)["scores"]["Set5"]["psnr"] > least and "not the authors' result" in text
    assert "| adapted" in basicsr("report")

    basicsr("download", name)
    basicsr("download", name)
    stored = torch.load(WEIGHTS_FOLDER / f"{name}.pth", weights_only=True)["params_ema"]
    checkpoint(lmlt_arch.ESCANet(8, 1), f"cache/{name}.pth")  # as another release left it
    assert all(gap(t, stored[key]) == 0 for key, t in lmlt_arch.load(name).state_dict().items())
    checkpoint(lmlt_arch.ESCANet(8, 1), WEIGHTS_FOLDER / f"{name}.pth")
    assert "holds other weights" in basicsr.refuses("download", name)


def test_a_trained_escanet_comes_before_the_adapted_one(published, basicsr):
    words = ("test", "-opt", OPTIONS / "test_ESCANet_Base_x4.yml", "--force_yml")
    assert "no file typo.pth" in basicsr.refuses(*words, "path:pretrain_network_g=typo.pth")
    models = Path("experiments/ESCANet_Base_x4/models")
    models.mkdir(parents=True)
    checkpoint(lmlt_arch.ESCANet(), models / "net_g_latest.pth")
    basicsr(*words, "datasets:test_2=~")
    assert "adapted" not in scores_of("ESCANet_Base_x4")
    assert scores_of("ESCANet_Base_x4")["scores"]["Set5"]["psnr"] < 20


@pytest.mark.parametrize(
    ("stage", "losses"), [("", ["l_pix", "l_taught"]), ("_gan", ["l_resnetfeature", "l_g_gan"])]
)
@pytest.mark.slow
def test_the_shipped_stages_train(stage, losses, published, data, basicsr, device):
    forced = [f"datasets:train:dataroot_gt={data / 'HR.lmdb'}", "datasets:val_2=~"]
    forced += [f"datasets:val:dataroot_gt={data / 'HR'}", "train:total_iter=1"]
    forced += ["datasets:train:batch_size_per_gpu=1", "datasets:train:num_worker_per_gpu=0"]
    if stage:
        random_resnet("resnet.pth")  # the real weights are a download
        forced += ["network_d:backbone=resnet.pth", "train:losses:0:backbone=resnet.pth"]
    if device.type == "cpu":
        forced.append("train:precision=float32")
    file = OPTIONS / f"train_LMLT_Tiny_photo{stage}_x2.yml"
    log = basicsr("train", "-opt", file, "--force_yml", *forced, "logger:print_freq=1")
    assert all(logged(log, name)[0] > 0 for name in losses) and logged(log, "# psnr")[0] > 20
