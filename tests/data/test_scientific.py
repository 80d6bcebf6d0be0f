"""One channel, 16 bits, and the scales 1 and 8."""

import random
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import spandrel
import tifffile
import torch
from basicsr.utils import imfrombytes
from helpers import (
    answer_key,
    checkpoint,
    gap,
    logged,
    pairs,
    photo,
    saved,
    scores_of,
    scoring_file,
    scrambled,
    train_file,
    upscaler,
    weight_gap,
)

import lmlt_arch
from lmlt_arch import LMLT, ESCANet
from lmlt_arch.data.bicubic import downscale
from lmlt_arch.data.readers import LmdbReader

GREY = {"dim": 8, "n_blocks": 1, "in_chans": 1, "upscaling_factor": 2}


def micrograph(seed, white=4095):
    coarse = np.random.default_rng(seed).random((6, 7))
    smooth = cv2.resize(coarse, (72, 64), interpolation=cv2.INTER_CUBIC)
    return (smooth.clip(0, 1) * white).round().astype(np.uint16)


def read(path):
    return cv2.imread(str(path), cv2.IMREAD_UNCHANGED)


def psnr(a, b, white=4095):
    return 10 * np.log10(white**2 / np.square((a.astype(float) - b)[2:-2, 2:-2]).mean())


@pytest.fixture
def slides(basicsr):
    Path("slides").mkdir()
    for index in range(3):
        tifffile.imwrite(f"slides/{index}.tif", micrograph(index))
    for flags in ([], ["--lmdb"]):
        basicsr("prepare", "slides", "--out", "set", "--scale", 1, 2, 8, *flags)
    return Path("set")


def test_any_number_of_channels_gives_the_plain_networks_answer(monkeypatch):
    chance = random.Random(0)
    for kernel, kind, channels in [
        (k, n, c) for k in ("", "off") for n in (LMLT, ESCANet) for c in (1, 2, 5)
    ]:
        monkeypatch.setenv("LMLT_ARCH_KERNEL", kernel)
        network = scrambled(kind(8, 1, scale=chance.choice([1, 2, 3, 8]), in_chans=channels))
        images = torch.rand(2, channels, chance.randint(1, 70), chance.randint(1, 70))
        model = lmlt_arch.load(checkpoint(network))
        assert ("fused" in model.describe()) == (channels < 3 and not kernel)
        assert gap(model(images), answer_key(network, images)) < 1e-4
    with pytest.raises(ValueError, match="takes 5 channels"):
        lmlt_arch.upscale(photo(9, 9), model)


def test_prepare_keeps_every_level_in_every_form(slides, basicsr):
    gt = micrograph(1)
    database = LmdbReader(slides / "HR.lmdb")
    basicsr("prepare", "slides", "--out", "tiles", "--scale", 2, "--keep-depth", "--tiles")
    basicsr("prepare", "set/HR", "--inputs", "set/LR_bicubic/X2", "--out", "own", "--keep-depth")
    copies = [read("set/HR/1.png"), read("set/LR_bicubic/X1/1x1.png"), database.opaque("1")]
    copies += [LmdbReader(Path("own/HR.lmdb")).opaque("1")]
    copies += [(LmdbReader(Path("tiles/HR.lmdb")).opaque("1_s001") / 65535 * 4095).round()]
    copies += [imfrombytes(bytes(database.content("1")), "unchanged")]
    assert all(np.array_equal(copy.squeeze(), gt) for copy in copies)
    assert "1.pgm (64,72,1) 0" in (slides / "HR.lmdb/meta_info.txt").read_text()
    assert read("set/LR_bicubic/X8/1x8.png").shape == (8, 9)
    assert "16 to 8" in basicsr(
        "prepare", "slides", "--out", "rounded", "--no-keep-depth", "--no-crop"
    )
    assert gap(read("rounded/HR/1.png")[..., 0] / 255, gt / 4095) <= 0.5 / 255

    eight = photo(40, 40)
    deep = downscale(eight.astype(np.uint16) * 257, 2)
    assert gap(deep / 257, downscale(eight, 2)) < 1.1 and (deep % 257).any()


@pytest.mark.parametrize(("kind", "scale"), [("LMLT", 2), ("ESCANet", 1), ("LMLT", 8)])
def test_one_channel_trains_resumes_and_upscales(kind, scale, slides, basicsr):
    sets = {f"datasets__train__{k}": v for k, v in pairs(slides, "T", scale, True).items()}
    sets |= {
        "datasets__val": pairs(slides, "Held", scale),
        "datasets__train__num_worker_per_gpu": 1,
    }
    network = GREY | {"type": kind, "upscaling_factor": scale}
    file = train_file(slides, scale=scale, network_g=network, **sets)
    log = basicsr("train", "-opt", file)
    unbroken = saved()
    Path("experiments/run/training_states/8.state").unlink()
    basicsr(
        "train", "-opt", file, "--auto_resume", "--force_yml", "datasets:train:num_worker_per_gpu=0"
    )
    assert weight_gap(saved(), unbroken) == 0

    basicsr("prepare", "slides", "--out", "datasets/benchmark/Set5", "--scale", scale)
    basicsr("test", "-opt", file, "--force_yml", "val:save_img=true")
    assert scores_of()["multiply_adds"] and list(scores_of()["scores"]) == ["Held"]
    for small in Path(f"set/LR_bicubic/X{scale}").iterdir():  # a set clips bicubic's overshoot
        cv2.imwrite(str(small), read(small).clip(0, 4095))
    basicsr("upscale", f"set/LR_bicubic/X{scale}", "-o", "large", "-opt", file)
    large = [read(f"large/{i}x{scale}.png") for i in range(3)]
    assert gap(large[0] / 1, read(f"results/run/visualization/Held/0x{scale}_run.png") / 1) <= 1
    mean = np.mean([psnr(image, micrograph(i)) for i, image in enumerate(large)])
    assert logged(log, "# psnr")[-1] == pytest.approx(mean, abs=1e-3)
    text = basicsr("compare", "slides/0.tif", "-opt", file, "-o", "c.svg")
    assert scale != 2 or f"run: {psnr(large[0], micrograph(0)):.2f} dB" in text


def test_16_bit_pairs_are_scored_and_saved_at_their_depth(basicsr):
    gt = micrograph(0, 65535)
    tifffile.imwrite("a.tif", gt)
    basicsr("prepare", "a.tif", "--out", "set", "--scale", 2, "--keep-depth")
    changes = {"val__metrics__psnr__test_y_channel": False, "val__save_img": True}
    changes["network_g"] = {"type": "LMLT", "dim": 8, "n_blocks": 1, "scale": 2}
    file = scoring_file(Path("set"), checkpoint(upscaler()), **changes)
    basicsr("test", "-opt", file)
    written = read("results/run/visualization/Held/ax2_run.png")
    assert written.dtype == np.uint16 and len(np.unique(written)) > 1000
    assert scores_of()["scores"]["Held"]["psnr"] == pytest.approx(
        psnr(written, gt[..., None], 65535)
    )

    alone = "datasets:test_1={name: Held, type: SingleImageDataset, dataroot_lq: set/LR_bicubic/X2}"
    basicsr("test", "-opt", file, "--force_yml", alone, "val:metrics=~")
    assert np.array_equal(read("results/run/visualization/Held/ax2_run.png"), written)


def test_colour_for_one_channel_is_luma_on_request_or_channel_by_channel(data, basicsr):
    file = train_file(data, network_g=GREY | {"type": "LMLT"})
    assert "is in colour" in basicsr.refuses("check", "-opt", file)
    basicsr("check", "-opt", file, "--force_yml", "datasets:train:color=y", "datasets:val:color=y")
    weights = checkpoint(scrambled(LMLT(**GREY)))
    pixels = photo(9, 11, channels=4)
    result = lmlt_arch.upscale(pixels, weights, ensemble=True)
    pixels[..., 3] = 255
    green = lmlt_arch.upscale(pixels[..., 1], weights, ensemble=True)
    assert result.shape == (18, 22, 4)
    assert np.array_equal(lmlt_arch.upscale(pixels, weights, ensemble=True)[..., 1], green)


@pytest.mark.slow
def test_one_channel_exports_and_is_studied(slides, basicsr):
    network = scrambled(LMLT(**GREY))
    weights = checkpoint(network)
    images = torch.rand(1, 1, 9, 12)
    basicsr("export", "--weights", weights, "-o", "m.onnx", "--size", "12x9")
    output = onnxruntime.InferenceSession("m.onnx").run(None, {"input": images.numpy()})[0]
    assert gap(output, network(images)) < 1e-4
    lmlt_arch.register_spandrel()
    assert spandrel.ModelLoader().load_from_file(weights).input_channels == 1
    for command in ("lam", "features"):
        basicsr(
            command, "slides/0.tif", "--downscale", "--weights", weights, "-o", f"{command}.svg"
        )
    basicsr("profile", "--weights", weights, "--size", "9x9")
    basicsr("bench", "--weights", weights, "--size", "9x9", "--against", "plain", "--no-memory")
