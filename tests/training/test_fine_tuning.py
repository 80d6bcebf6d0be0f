"""Runs that start from weights: their first scores, replay, blends, and `basicsr finetune`."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    UPSCALER,
    checkpoint,
    gap,
    logged,
    logged_steps,
    pairs,
    photo,
    pixels_of,
    random_resnet,
    resumed_gap,
    save_image,
    saved,
    scrambled,
    train_file,
    tree,
    upscaler,
)

import lmlt_arch
from lmlt_arch import ESCANet
from lmlt_arch.common.errors import UserError
from lmlt_arch.config.option_file import read_option_file
from lmlt_arch.config.schema import Options, validate
from lmlt_arch.data.readers import open_reader
from lmlt_arch.recipes.fine_tuning import STARTS, fine_tuning_file
from lmlt_arch.weights.names import NAMES, PHOTO, SHARP

RESULT = "experiments/run/models/net_g_latest.pth"


def from_weights(data, **changes):
    start = checkpoint(upscaler(), "start.pth")
    return train_file(data, network_g=UPSCALER, path={"pretrain_network_g": start}, **changes)


def gains(text):
    """Returns the start, the end and the change in each row of the table."""
    rows = re.findall(r"(?m)^(\w+) +(\w+) +([\d.]+) +([\d.]+) +([-+][\d.]+) ", text)
    return {(name, metric): tuple(map(float, scores)) for name, metric, *scores in rows}


def test_the_start_is_scored_as_test_scores_it_also_after_resuming(data, basicsr):
    file = from_weights(data, train__optim_g__lr=1e-4)
    difference, text = resumed_gap(basicsr, file)
    start, end, change = gains(text)["Held", "psnr"]
    assert difference == 0 and change == pytest.approx(end - start, abs=2e-4)
    assert text.index("@ 0 iter") < text.index("iter:       1,")
    forced = ("--force_yml", "path:pretrain_network_g=start.pth")
    assert f"# psnr: {start:.4f}" in basicsr("test", "-opt", file, *forced)
    (log,) = (
        each for each in Path("experiments/again").glob("*.log") if "Resum" in each.read_text()
    )
    assert gains(log.read_text()) == gains(text)


def test_a_run_that_only_does_harm_keeps_the_start_as_its_best(data, basicsr):
    text = basicsr("train", "-opt", from_weights(data, steps=4, train__optim_g__lr=0.3))
    assert "net_g_best.pth holds the starting weights" in text
    start = torch.load("start.pth")["params"]
    assert all(saved(step="best")["params_ema"][key].equal(start[key]) for key in start)


def test_random_weights_are_neither_scored_nor_blended(data, basicsr):
    text = basicsr("train", "-opt", train_file(data, steps=4))
    assert "@ 0 iter" not in text and not gains(text)
    with pytest.raises(UserError, match="records no starting weights"):
        lmlt_arch.load(RESULT, blend=0.5)


def test_a_result_blends_with_its_start(data, basicsr, monkeypatch):
    basicsr("train", "-opt", from_weights(data, steps=4))
    start, end = torch.load("start.pth")["params"], saved()["params_ema"]
    for share in (0, 0.25, 1):
        for key, weight in lmlt_arch.load(RESULT, blend=share).state_dict().items():
            assert gap(weight, (1 - share) * start[key] + share * end[key]) < 1e-6
    image = save_image(photo(12, 20), "in.png")
    expected = lmlt_arch.upscale(photo(12, 20), lmlt_arch.load(RESULT, blend=0.25))
    basicsr("upscale", image, "-o", "a.png", "--weights", RESULT, "--blend", 0.25)
    basicsr("upscale", image, "-o", "b.png", "-opt", "train.yml", "--blend", 0.25)
    basicsr("export", "--weights", RESULT, "--blend", 0.25, "-o", "blend.safetensors")
    basicsr("upscale", image, "-o", "c.png", "--weights", "blend.safetensors")
    assert all(np.array_equal(pixels_of(f"{name}.png"), expected) for name in "abc")
    with pytest.raises(UserError, match="from 0 to 1"):
        lmlt_arch.load(RESULT, blend=2)

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert gap(lmlt_arch.load(f"../{RESULT}", blend=0).to_feat.bias, start["to_feat.bias"]) == 0
    checkpoint(upscaler(), "../start.pth")
    with pytest.raises(UserError, match="now holds other weights"):
        lmlt_arch.load(f"../{RESULT}", blend=0.5)
    Path("../start.pth").unlink()
    with pytest.raises(UserError, match=r"started from start\.pth"):
        lmlt_arch.load(f"../{RESULT}", blend=0.5)


def two_sets(data, weights, **changes):
    one = pairs(data, lmdb=True)
    lists = {f"datasets__train__{key}": [one[key]] * 2 for key in ("dataroot_gt", "dataroot_lq")}
    replay = {"teacher": "start.pth", "set": 1}
    keys = {"datasets__train__sampling_weights": weights, "train__replay": replay}
    # On a patch of less than a cell, LMLT's border differs between training and inference.
    start = checkpoint(scrambled(ESCANet(8, 1, scale=2)), "start.pth")
    return train_file(data, path={"pretrain_network_g": start}, **lists | keys | changes)


@pytest.mark.parametrize("micro_batch", [None, 1])
def test_only_the_replayed_set_takes_the_teachers_results(micro_batch, data, basicsr):
    def first_loss(weights):
        file = two_sets(data, weights, steps=1, train__micro_batch_size=micro_batch)
        return logged(basicsr("train", "-opt", file), "l_pix")[0]

    assert first_loss([1e-9, 1]) < 1e-6 < 1e-3 < first_loss([1, 1e-9])


def test_a_replay_resumes_exactly_and_needs_its_set(data, basicsr):
    assert resumed_gap(basicsr, two_sets(data, None))[0] == 0
    forced = ("--force_yml", "train:replay:set=2")
    assert "train.replay.set" in basicsr.refuses("check", "-opt", "train.yml", *forced)
    forced = ("--force_yml", f"train:replay:teacher={PHOTO[4]}")
    assert "train.replay.teacher" in basicsr.refuses("check", "-opt", "train.yml", *forced)


def folder_of(count):
    for index in range(count):
        save_image(photo(70, 90, seed=index), f"my images/{index}.png")
    return "my images"


def test_every_name_has_a_valid_option_file():
    assert STARTS.keys() == set(NAMES)
    for start in STARTS:
        Path("a.yml").write_text(fine_tuning_file("2024", start, Path("datasets/2024"), 3))
        options = validate(Options, read_option_file(Path("a.yml")))
        assert (options.name, options.path.pretrain_network_g) == ("2024", start)


def test_finetune_refuses_before_it_writes(basicsr):
    def refusal(*words):
        before = tree(".")
        text = basicsr.refuses("finetune", *words, "--name", "mine")
        assert tree(".") == before
        return text

    assert "at least two images" in refusal(folder_of(1))
    images = folder_of(3)
    assert SHARP[2] in refusal(images, "--weights", "LMLT_Tiny_sharp_2")
    save_image(photo(8, 90), f"{images}/thin.png")
    assert "thin.png is too small" in refusal(images)
    Path(images, "thin.png").write_bytes(b"no image")
    assert "thin.png" in refusal(images)
    save_image(photo(8, 8), "datasets/mine/precious.png")
    assert "another --name" in refusal(images)


@pytest.mark.slow
def test_finetune_from_a_folder_to_a_blend(basicsr):
    random_resnet("resnet18.pth")
    forced = [
        "train:losses:2:backbone=resnet18.pth",
        "val:metrics:resnet_distance:backbone=resnet18.pth",
        "logger:print_freq=1",
    ]
    flags = ("--name", "mine", "--weights", SHARP[2], "--iterations", 2, "--force_yml", *forced)
    text = basicsr("finetune", folder_of(6), *flags)
    assert logged_steps(text) == [1, 2] and "experiments/mine/models/net_g_best.pth" in text
    assert len(gains(text)) == 4
    assert open_reader(Path("datasets/mine/held_out.lmdb")).keys() == ["0", "5"]
    assert open_reader(Path("datasets/mine/train.lmdb")).keys() == ["1", "2", "3", "4"]

    moved = shutil.move("experiments/mine/models/net_g_latest.pth", "mine.pth")
    pixels = photo(12, 20)
    at_start = lmlt_arch.upscale(pixels, lmlt_arch.load(moved, blend=0))
    assert np.array_equal(at_start, lmlt_arch.upscale(pixels, SHARP[2]))
    assert "basicsr train -opt options/train_mine.yml" in basicsr.refuses("finetune", "x", *flags)
    basicsr("train", "-opt", "options/train_mine.yml", "--auto_resume", "--force_yml", *forced)
