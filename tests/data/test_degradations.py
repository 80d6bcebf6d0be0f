"""Inputs that are made on the fly from clean photos."""

import io
import random
import sys
import zlib
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    checkpoint,
    gap,
    logged,
    on,
    photo,
    pixels_of,
    save_image,
    saved,
    scores_of,
    scoring_file,
    train_file,
    upscaler,
    weight_gap,
)
from PIL import Image

from lmlt_arch import ESCANet
from lmlt_arch.common.errors import UserError
from lmlt_arch.config.degradation import PRESETS, DegradationOptions
from lmlt_arch.data.augmentation import vary_colours
from lmlt_arch.data.bicubic import _shrink_rows, downscale
from lmlt_arch.data.degradations import DegradedPair
from lmlt_arch.data.degraded_dataset import DegradedDataset, seeded
from lmlt_arch.losses.luma_loss import LumaRMSELoss
from lmlt_arch.training import Request
from lmlt_arch.training.dry_run import batch_after
from lmlt_arch.training.plan import planned

RELEASED_DRAWS = {
    "mild": 2637262542,
    "photo": 3283012146,
    "strong": 2634717787,
    "real_esrgan": 1122580049,
}


def degraded(gt, scale=2, seed=0, **damage):
    with seeded(seed):
        return DegradedPair(gt, scale, DegradationOptions.model_validate(damage))


def section(root, damage="strong", **keys):
    named = {"name": "Photos", "type": "DamagedPhotoDataset"}
    return named | {"dataroot_gt": str(root), "damage": damage} | keys


def photo_file(data, damage="strong", **changes):
    loader = {"gt_size": 32, "batch_size_per_gpu": 2, "num_worker_per_gpu": 0}
    variety = {"gt_zoom": [0.7, 1], "gt_recolour": 0.5, "gt_contrast": 0.5}
    sets = {"datasets__train": section(data / "HR.lmdb", damage, **loader, **variety)}
    return train_file(data, **sets | {"datasets__val": section(data / "HR", damage)} | changes)


@pytest.mark.parametrize("preset", PRESETS)
def test_any_size_scale_depth_and_colour(preset):
    chance = random.Random(preset)
    for case in range(24):
        scale = chance.choice([1, 2, 3, 4, 8])
        channels = chance.choice([1, 3])
        pixels = photo(chance.randint(1, 50), chance.randint(1, 50), seed=case)
        pixels = pixels[..., 0].astype(np.uint16) * 257 if case % 3 == 0 else pixels
        pixels = pixels[..., 0] if channels == 1 and pixels.ndim == 3 else pixels
        save_image(pixels, f"{case}/a.png")
        side = scale * chance.choice([1, 7, 16, 33])
        keys = {"phase": "train", "scale": scale, "gt_size": side, "gt_zoom": [0.3, 1]}
        keys |= {"gt_recolour": 0.5, "gt_contrast": 0.5}
        with seeded(case):
            sample = DegradedDataset(section(case, preset, **keys), channels)[0]
        assert sample["gt"].shape == (channels, side, side)
        assert sample["lq"].shape == (channels, side // scale, side // scale)
        assert sample["bit_depth"] == 8 * pixels.itemsize
        assert side == scale or abs(sample["lq"].mean() - sample["gt"].mean()) < 0.2


@pytest.mark.parametrize("scale", [2, 4])
def test_the_quick_reduction_is_the_exact_one(scale):
    chance = np.random.default_rng(scale)
    for case in range(60):
        shape = (*chance.integers(1, 24, 2) * scale, chance.choice([1, 3, 4]))
        gt = (
            chance.integers(0, 256, shape, np.uint8)
            if case % 2
            else chance.integers(0, 2, shape, np.uint8) * 255
        )
        exact = _shrink_rows(_shrink_rows(gt, scale).swapaxes(0, 1), scale).swapaxes(0, 1)
        assert np.array_equal(downscale(gt, scale), exact)


def test_recolouring_shuffles_and_inverts_the_channels():
    patch = np.full((2, 2, 3), (1, 2, 3), np.uint8)
    with seeded(0):
        seen = {tuple(vary_colours(patch, 1, 0)[0, 0]) for _ in range(200)}
    assert seen == {*permutations((1, 2, 3)), *permutations((254, 253, 252))}


def test_contrast_rises_alike_at_both_depths():
    patch = photo(24, 24) // 4 + 96
    for seed in range(20):
        with seeded(seed):
            hard = vary_colours(patch, 0, 1)
        with seeded(seed):
            deep = vary_colours(patch.astype(np.uint16) * 257, 0, 1)
        assert np.abs(deep / 257 - hard).max() < 0.51
        assert np.all(hard.std((0, 1)) > 1.4 * patch.std((0, 1)))


def test_variety_changes_the_pair_as_one_and_only_in_training():
    pixels = photo(16, 16)
    save_image(pixels, "photos/a.png")
    keys = {"scale": 2, "gt_size": 16, "use_hflip": False, "use_rot": False, "gt_contrast": 1}
    for phase in ("train", "val"):
        drawn = DegradedDataset(section("photos", {"clean": 1}, phase=phase, **keys)).draw(0)
        assert np.array_equal(drawn.gt, pixels) == (phase == "val")
        assert np.array_equal(drawn.pixels, downscale(drawn.gt, 2))
    before = random.getstate()
    assert vary_colours(pixels, 0, 0) is pixels and random.getstate() == before


def test_a_set_built_by_hand_takes_what_a_run_does(monkeypatch):
    save_image(photo(40, 40), "photos/a.png")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    keys = {"phase": "train", "scale": 2, "gt_size": 16, "use_flip": False}
    photos = DegradedDataset(section("", **keys) | {"dataroot_gt": Path("~/photos")})
    assert photos.opt["use_hflip"] is False and photos[0]["gt"].shape == (3, 16, 16)
    for gt_size, cause in ((None, "is required"), (15, "not a multiple")):
        with pytest.raises(UserError, match=cause):
            DegradedDataset(section("photos", **keys | {"gt_size": gt_size}))


@pytest.mark.parametrize("scale", [1, 2, 3, 4])
def test_an_undegraded_input_is_the_standard_one(scale):
    gt = photo(48, 60)
    for damage in ({}, {"preset": "real_esrgan", "clean": 1}):
        assert np.array_equal(degraded(gt, scale, **damage).pixels, downscale(gt, scale))


@pytest.mark.parametrize(
    ("name", "keys", "pillows"),
    [("jpeg", {}, {}), ("jpeg", {"full_colour": 1}, {"subsampling": 0}), ("webp", {}, {})],
)
def test_compression_is_that_of_a_saved_file(name, keys, pillows):
    gt = photo(96, 80)
    file = io.BytesIO()
    Image.fromarray(downscale(gt, 2)).save(file, name, quality=65, **pillows)
    assert gap(degraded(gt, **{name: {"quality": 65, **keys}}).pixels, pixels_of(file).copy()) <= 1


@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
@pytest.mark.parametrize("kind", [{}, {"grey": 1}, {"shot": 1}, {"coarse": 1}])
def test_noise_has_its_sigma_in_8_bit_levels(kind, depth):
    level = np.iinfo(depth).max // 255
    gt = (photo(200, 200) // 2 + 64).astype(depth) * level
    noise = (degraded(gt, 1, noise={"sigma": 7, **kind}).pixels.astype(float) - gt) / level
    assert noise.std() == pytest.approx(7, rel=0.03) and abs(noise.mean()) < 0.2
    assert (np.ptp(noise, axis=2).max() < 1.1) == ("grey" in kind)
    neighbours = np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1]
    assert (neighbours > 0.2) == ("coarse" in kind)


def test_sharpening_leaves_a_halo_on_both_sides_of_an_edge():
    gt = np.full((16, 16, 3), 80, np.uint8)
    gt[:, 8:] = 160
    row = degraded(gt, 1, sharpen={"sigma": 1, "amount": 1}).pixels[0, :, 0]
    assert row[[0, 7, 8, 15]].tolist() == [80, 56, 184, 160]


def test_each_video_codec_keeps_colours_and_loses_more_at_a_higher_qp():
    gt = np.asarray(Image.fromarray(photo(21, 27)).resize((81, 63)))
    errors = {}
    for seed in range(12):
        for qp in (10, 38):
            drawn = degraded(gt, 1, seed, video={"qp": qp, "off_grid": 0.5})
            error = drawn.pixels.astype(float) - gt
            errors.setdefault(drawn.applied[0].split()[0], {})[qp] = error.std()
            assert qp > 10 or np.abs(error.mean((0, 1))).max() < 1
    assert errors.keys() == {"H.264", "MPEG-4", "MPEG-2"}
    assert all(each[38] > 1.5 * each[10] for each in errors.values())


def test_the_video_step_asks_for_its_extra_before_training(data, basicsr, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    rare = {"earlier": {"video": {"qp": 30, "probability": 1e-9}}}
    assert "video" in basicsr.refuses("check", "-opt", photo_file(data, rare))


def test_patterns_have_two_colours_and_stay_out_of_validation():
    pixels = photo(40, 40)[..., [0, 0, 0]]
    save_image(pixels, "photos/a.png")
    keys = {"gt_size": 24, "patterns": 1}
    flat = 0
    for seed in range(80):
        scale = 1 + seed % 4
        channels = 1 if seed % 5 == 0 else 3
        photos = DegradedDataset(section("photos", phase="train", scale=scale, **keys), channels)
        with seeded(seed):
            sample = photos[0]
        assert sample["gt"].shape == (channels, 24, 24)
        assert gap(torch.nn.functional.avg_pool2d(sample["gt"], scale), sample["lq"]) < 0.6 / 255
        colours = sample["gt"].flatten(1)
        spreads = torch.linalg.svdvals(colours - colours.mean(1, keepdim=True)) / 24
        assert (spreads[1:] < 1 / 255).all()
        flat += spreads[0] < 1e-5
    assert 30 < flat < 70
    held = DegradedDataset(section("photos", phase="val", scale=2, **keys))
    assert np.array_equal(held.draw(0).gt, pixels)


@pytest.mark.parametrize(("preset", "checksum"), RELEASED_DRAWS.items())
def test_a_released_preset_draws_what_it_did(preset, checksum):
    """Stored scores of a seeded validation set depend on it."""
    drawn = [degraded(photo(16, 16), seed=seed, preset=preset).applied for seed in range(30)]
    assert zlib.crc32(str(drawn).encode()) == checksum


def test_blur_is_in_input_pixels_and_nothing_shifts_the_image():
    def centre_and_spread(pixels):
        weights = pixels[..., 0].sum(0) / pixels[..., 0].sum()
        centre = weights @ np.arange(len(weights))
        return centre, weights @ (np.arange(len(weights)) - centre) ** 2

    for scale in (1, 2, 4):
        bump = np.exp(-(((np.arange(64 * scale) + 0.5) / scale - 30) ** 2) / 50)
        gt = (np.outer(bump, bump)[..., None].repeat(3, 2) * 65535).astype(np.uint16)
        centre, spread = centre_and_spread(downscale(gt, scale))
        blurred = centre_and_spread(degraded(gt, scale, blur={"sigma": 2}).pixels)
        assert blurred == pytest.approx((centre, spread + 4), abs=0.05)
        steps = {"blur": {"sigma": 0.5, "irregular": 1}, "resize": {"factor": [0.5, 3]}}
        steps |= {"jpeg": {"quality": 100, "off_grid": 1}, "video": {"qp": 1, "off_grid": 1}}
        for seed in range(8):
            pixels = degraded(gt, scale, seed, earlier=steps, antialias=0.5, **steps).pixels
            assert centre_and_spread(pixels)[0] == pytest.approx(centre, abs=0.1)


def test_nearest_takes_single_pixels():
    gt = photo(32, 32)
    pair = degraded(gt, 4, nearest=1, resize={"factor": 1})
    assert np.array_equal(pair.pixels, gt[2::4, 2::4]) and pair.applied == ["nearest to 1"]


def test_probabilities_and_changes_to_a_preset():
    keys = {"preset": "mild", "clean": 0.5, "jpeg": {"probability": 0.4}, "noise": None}
    histories = [" ".join(degraded(photo(8, 8), seed=seed, **keys).applied) for seed in range(600)]
    qualities = [int(applied.split()[1]) for applied in histories if applied.startswith("JPEG")]
    assert len(qualities) / 600 == pytest.approx(0.2, abs=0.05)
    assert [min(qualities), max(qualities)] == PRESETS["mild"]["jpeg"]["quality"]
    assert not any("noise" in applied for applied in histories)


def test_the_luma_loss_is_each_patchs_error_in_y():
    loss = LumaRMSELoss(2)
    gt = torch.rand(2, 3, 8, 8)
    offsets = torch.tensor([0.1, 0.3]).view(2, 1, 1, 1)
    for channels in (1, 3):
        found = loss((gt + offsets)[:, :channels], gt[:, :channels])
        assert found.item() == pytest.approx(0.4, abs=1e-4)
    tint = torch.tensor([0.587, -0.299, 0]).view(3, 1, 1)  # of no luma
    expected = 2 * (0.1 * tint.square().mean()).sqrt().item()
    assert loss(gt + tint, gt).item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("scale", [1, 2])
def test_a_run_follows_from_its_seed_and_resumes(scale, data, basicsr, device):
    keys = {"scale": scale, "network_g__upscaling_factor": scale, **on(device)}
    keys |= {"train__precision": "bfloat16", "train__micro_batch_size": 1}
    file = photo_file(data, **keys)
    log = basicsr("train", "-opt", file)
    unbroken = saved()
    Path("experiments/run/training_states/8.state").unlink()
    workers = "datasets:train:num_worker_per_gpu=2"
    again = basicsr("train", "-opt", file, "--auto_resume", "--force_yml", workers)
    assert logged(again, "l_pix") == pytest.approx(logged(log, "l_pix")[4:], rel=0.01)
    assert device.type == "cuda" or weight_gap(saved(), unbroken) == 0
    assert saved(step="best")["best"]["dataset"] == "Photos"


def test_a_teacher_may_see_the_clean_input(data, basicsr):
    # An ESCANet matches itself on any patch. LMLT's edge differs in training mode.
    taught = {"path__pretrain_network_g": checkpoint(ESCANet(8, 1, 2))}
    taught |= {"train__losses": [{"type": "L1Loss", "teacher": "net.pth"}], "steps": 1}
    noise = {"noise": {"sigma": 20}}
    assert logged(basicsr("train", "-opt", photo_file(data, noise, **taught)), "l_l1")[0] < 1e-5
    checkpoint(upscaler())
    taught["network_g"] = {"type": "LMLT", "dim": 8, "n_blocks": 1, "scale": 2}
    file = photo_file(data, noise, train__teacher_input="clean", **taught)
    assert logged(basicsr("train", "-opt", file), "l_l1")[0] > 0.03
    with planned(Request(Path(file))) as plan:
        batch = batch_after(plan, 0, torch.device("cpu"))
    gt, clean = ((batch[k][1] * 255).round().byte().permute(1, 2, 0) for k in ("gt", "lq_clean"))
    assert np.array_equal(downscale(gt.numpy(), 2), clean)
    paired = train_file(data, train__teacher_input="clean", **taught)
    assert "knows the clean input" in basicsr.refuses("check", "-opt", paired)


def test_a_validation_set_is_fixed_and_can_be_written(data, basicsr):
    weights = checkpoint(upscaler())
    scores = []
    basicsr("damage", "-opt", photo_file(data), "--set", "val", "-o", "fixed")
    written = {"name": "Photos", "dataroot_gt": "fixed/HR", "dataroot_lq": "fixed/LR"}
    other = section(data / "HR", {"preset": "strong", "seed": 1})
    for seed, held in enumerate([section(data / "HR"), written, other]):
        keys = {"network_g": {"type": "LMLT", "dim": 8, "n_blocks": 1, "scale": 2}}
        keys |= {"manual_seed": seed, "datasets__test_1": held}
        basicsr("test", "-opt", scoring_file(data, weights, **keys))
        scores.append(scores_of()["scores"])
    assert scores[0] == scores[1] != scores[2]
    assert "exists" in basicsr.refuses("damage", "-opt", "train.yml", "--set", "val", "-o", "fixed")
    assert "no end" in basicsr.refuses("damage", "-opt", "train.yml", "-o", "other")


def test_the_sheet_shows_the_runs_first_pairs(data, basicsr):
    file = photo_file(data)
    basicsr("damage", "-opt", file, "-o", "pairs.png", "--pairs", 2)
    with planned(Request(Path(file))) as plan:
        batch = batch_after(plan, 0, torch.device("cpu"))
    sheet = pixels_of("pairs.png")[8:264]
    for key, shown in (("lq", sheet[::16, 544:800:16]), ("gt", sheet[::8, 802:1058:8])):
        assert gap(batch[key][1].permute(1, 2, 0) * 255, shown.copy()) < 1e-3
    assert "no DamagedPhotoDataset" in basicsr.refuses(
        "damage", "-opt", train_file(data), "-o", "x"
    )


@pytest.mark.parametrize(
    ("forced", "cause"),
    [
        ("damage=fotos", "Did you mean photo?"),
        ("damage=~", "damage: this key is required"),
        ("damage={jpg: {quality: 50}}", "Did you mean jpeg?"),
        ("damage={jpeg: {quality: [90, 50]}}", "damage.jpeg.quality: write one number"),
        ("damage={jpeg: {quality: 0.8}}", "damage.jpeg.quality"),
        ("damage={noise: {sigma: 5, probability: 50}}", "damage.noise.probability"),
        ("damage={blur: {sigma: 1000}}", "damage.blur.sigma"),
        ("damage={blur: {}}", "damage.blur.sigma: this key is required"),
        ("gt_zom=1", "Did you mean gt_zoom?"),
        ("gt_contrast=2", "gt_contrast"),
        ("gt_size=~", "gt_size: this key is required"),
        ("gt_size=33", "not a multiple"),
        ("dataroot_lq=.", "makes its own inputs"),
        ("dataroot_gt=.", "no images"),
        ("dataroot_gt=absent", "no folder"),
    ],
)
def test_mistakes_are_named(forced, cause, data, basicsr):
    words = ("-opt", photo_file(data), "--force_yml", f"datasets:train:{forced}")
    assert cause in basicsr.refuses("check", *words)
    assert cause in basicsr.refuses("damage", *words, "-o", "pairs.png")
