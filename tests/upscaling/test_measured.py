"""Measured data keeps its values and its levels, and grey stays grey."""

import shutil
import warnings
from pathlib import Path

import av
import numpy as np
import pytest
import tifffile
import torch
from data.test_scientific import micrograph, read
from helpers import (
    UPSCALER,
    checkpoint,
    gap,
    pairs,
    photo,
    pixels_of,
    save_image,
    saved,
    scores_of,
    scoring_file,
    scrambled,
    train_file,
    upscaler,
    weight_gap,
)
from PIL import Image
from samples import sample

import lmlt_arch
from lmlt_arch.data import base_dataset
from lmlt_arch.data.bicubic import downscale
from lmlt_arch.upscaling import images as measured
from lmlt_arch.upscaling.pixels import upscale_pixels


def cell_means(large, scale):
    height, width = (side // scale for side in large.shape[:2])
    return large.reshape(height, scale, width, scale, -1).mean((1, 3))


@pytest.mark.parametrize("scale", [2, 4])
def test_a_dim_stack_keeps_its_background_and_its_spots(scale, basicsr):
    source = sample("dim_stack.tif")
    basicsr("upscale", source, "-o", "out.tif", "--scale", scale)
    for small, large in zip(tifffile.imread(source), tifffile.imread("out.tif"), strict=True):
        assert gap(cell_means(large, scale)[..., 0], small / 1) <= 0.5
        assert (
            large.min() >= 2 * int(small.min()) - small[small < 1000].max() > 0
        )  # no dark ring around a spot
        reduced = downscale(large[..., None], scale)[..., 0] - 200.0
        spots = small > 1000
        assert spots.sum() == 16 and abs(reduced[~spots].mean()) < 0.02 * 200
        for y, x in np.argwhere(spots):
            around = slice(y - 2, y + 3), slice(x - 2, x + 3)
            assert reduced[around].sum() == pytest.approx((small[around] - 200.0).sum(), rel=0.1)


@pytest.mark.parametrize("divisor", [65535, 4095, 1736])
@pytest.mark.parametrize("weights", [None, "LMLT_Tiny_photo_x4"])
def test_the_same_stack_as_floats_keeps_its_values(divisor, weights):
    stack = tifffile.imread(sample("dim_stack.tif"))[:2, :32, :32]
    array = lmlt_arch.upscale(stack[0] / divisor, weights)
    assert gap(cell_means(array, 4)[..., 0] * divisor, stack[0] / 1) < 0.01
    tensor = lmlt_arch.upscale(torch.tensor(stack[:, None] / divisor).float(), weights)
    assert gap(torch.nn.functional.avg_pool2d(tensor, 4)[:, 0] * divisor, stack / 1) < 0.01
    in_16_bits = lmlt_arch.upscale(stack[0], weights)
    assert divisor != 65535 or gap(array * divisor, in_16_bits / 1) < 1


@pytest.mark.parametrize("flags", [{"imagej": True}, {"ome": True}, {}])
def test_a_bright_stack_of_8_bits_is_measured_data(flags, basicsr):
    stack = np.random.default_rng(0).integers(90, 130, (2, 16, 20), np.uint8)
    stack[:, 8, 8] = 250
    tifffile.imwrite("in.tif", stack, **flags)
    basicsr("upscale", "in.tif", "-o", "out.tif")
    pages = [page.asarray() for page in tifffile.TiffFile("out.tif").pages]
    for small, large in zip(stack, pages, strict=True):
        assert large.dtype == np.uint8 and gap(cell_means(large, 4)[..., 0], small / 1) <= 0.5
    with pytest.warns(UserWarning, match="2 frames"):
        assert np.array_equal(lmlt_arch.upscale(Image.open("in.tif")), pages[0])


def test_a_dim_image_of_8_bits_is_measured_data_unless_it_has_a_white_level(basicsr):
    dim = photo(30, 30) // 8
    dim[9, 9] = 200
    assert "it is dim" in basicsr("upscale", save_image(dim, "in.png"), "-o", "out.png")
    assert gap(cell_means(pixels_of("out.png"), 4), dim / 1) <= 0.5
    assert np.array_equal(lmlt_arch.upscale(dim), pixels_of("out.png"))
    text = basicsr("upscale", "in.png", "-o", "photo.png", "--white-level", 255, "--detail", 1)
    assert "it is dim" not in text
    sharp = lmlt_arch.load("LMLT_Tiny_sharp_x4")
    assert gap(pixels_of("photo.png") / 1, upscale_pixels(sharp, dim) / 1) <= 1


def test_photos_and_line_art_stay_photos_as_floats():
    ink = np.zeros((20, 20, 4), np.uint8)
    ink[8:12] = (20, 20, 40, 255)
    sharp = lmlt_arch.load("LMLT_Tiny_sharp_x4")
    for pixels in (photo(20, 20), photo(20, 20) // 2, ink):
        assert gap(lmlt_arch.upscale(pixels / 255) * 255, upscale_pixels(sharp, pixels) / 1) <= 1


def write_video(frames, stored):
    with av.open("in.mkv", "w") as container:
        height, width = frames[0].shape[:2]
        stream = container.add_stream("ffv1", 25, width=width, height=height, pix_fmt=stored)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, stored)))
        container.mux(stream.encode())


def frames_of(file, layout):
    with av.open(str(file)) as container:
        return [frame.to_ndarray(format=layout) for frame in container.decode(video=0)]


def test_a_video_of_a_dim_stack_gives_the_stacks_result(basicsr):
    basicsr("upscale", sample("dim_stack.tif"), "-o", "out.tif")
    video = sample("dim_grey_16.mkv")
    assert "lossy" not in basicsr("upscale", video, "-o", "out")
    assert np.array_equal(frames_of("out/dim_grey_16.mkv", "gray16le"), tifffile.imread("out.tif"))
    assert "h264 is lossy" in basicsr("upscale", video, "-o", "out.mp4")
    assert np.median(frames_of("out.mp4", "gray16le")) == pytest.approx(200, abs=75)  # one level


def test_dim_rgb_video_of_16_bits_keeps_its_values(basicsr):
    values = photo(16, 16) * np.uint16(4)
    write_video([values], "gbrp16le")
    basicsr("upscale", "in.mkv", "-o", "out.mkv")
    assert gap(cell_means(frames_of("out.mkv", "rgb48le")[0], 4), values / 1) <= 0.5


def test_dim_grey_video_of_8_bits_keeps_its_values(basicsr):
    values = np.random.default_rng(0).integers(5, 30, (16, 16), np.uint8)
    write_video([values], "gray")
    assert "lossy" not in basicsr("upscale", "in.mkv", "-o", "out.mkv")
    assert gap(cell_means(frames_of("out.mkv", "rgb24")[0], 4)[..., 0], values / 1) <= 0.5


@pytest.mark.parametrize("fades_in", [False, True])
def test_a_video_is_measured_data_only_if_all_its_frames_are_dim(fades_in, basicsr):
    noise = np.random.default_rng(0).integers(5, 30, (16, 16), np.uint8)
    write_video([noise, noise * (8 if fades_in else 2)], "gray")
    text = basicsr("upscale", "in.mkv", "-o", "out.mkv", "--codec", "ffv1")
    is_kept = gap(cell_means(frames_of("out.mkv", "rgb24")[0], 4)[..., 0], noise / 1) <= 0.5
    assert is_kept == ("it is dim" in text) == (not fades_in)


@pytest.mark.parametrize("peak", [4200, 5000, 60_000])
def test_values_above_the_white_level_are_kept(peak, weights):
    values = np.full((60, 60), 1000, np.uint16)
    values[20:25, 20:25] = peak
    result = lmlt_arch.upscale(values, lmlt_arch.load(weights), white_level=4095)
    assert cell_means(result, 2)[21:24, 21:24] == pytest.approx(peak, abs=10)
    assert result[4:30, 4:-4] == pytest.approx(1000, abs=10)


@pytest.mark.parametrize("background", [0.01, 0.5])
def test_floats_outside_0_to_1_are_kept(background, weights):
    values = np.full((60, 60), background)
    values[20:25, 20:25] = 1.4
    values[40:45, 40:45] = -0.3
    means = cell_means(lmlt_arch.upscale(values, lmlt_arch.load(weights)), 2)[..., 0]
    assert [means[22, 22], means[42, 42], means[5, 5]] == pytest.approx(
        [1.4, -0.3, background], abs=0.005
    )


@pytest.mark.parametrize("marked", ["unassalpha", "assocalpha"])
def test_four_planes_keep_their_values_where_the_fourth_is_zero(marked, basicsr):
    planes = tifffile.imread(sample("four_channels.tif"))
    tifffile.imwrite(
        "in.tif", planes, photometric="rgb", planarconfig="separate", extrasamples=[marked]
    )
    basicsr("upscale", "in.tif", "-o", "out.tif")
    assert gap(cell_means(tifffile.imread("out.tif"), 4), planes.transpose(1, 2, 0) / 1) <= 0.5


def test_a_16_bit_cut_out_has_no_fringe_and_keeps_what_it_hides():
    logo = np.zeros((16, 16, 4), np.uint16)
    logo[4:12, 4:12] = (60_000, 50_000, 9000, 65535)
    result = lmlt_arch.upscale(logo)
    assert np.abs(result[result[..., 3] > 0] - logo[8, 8].astype(int)).max() <= 1
    assert gap(cell_means(result, 4), logo / 1) <= 0.5


def test_a_pil_image_of_several_frames_says_that_it_gives_one(weights):
    with Image.open(sample("three_frames.gif")) as image:
        with pytest.warns(UserWarning, match="3 frames") as caught:
            lmlt_arch.upscale(image, weights)
        assert caught[0].filename == __file__
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            lmlt_arch.upscale(image.copy(), weights)


def test_twelve_bits_of_colour_are_never_crushed_into_a_pil_image():
    values = photo(12, 12) * np.uint16(16)
    model = lmlt_arch.load("LMLT_Tiny_photo_x2")
    tifffile.imwrite("twelve.tif", values)
    with pytest.raises(ValueError, match=f"end at {values.max()} .* uint16 array"):
        lmlt_arch.upscale("twelve.tif", model)
    assert gap(cell_means(lmlt_arch.upscale(values, model), 2), values / 1) <= 0.5


@pytest.mark.parametrize("bright_rows", [1, 9])
def test_a_dim_background_in_colour_is_never_crushed_beside_bright_parts(bright_rows):
    values = np.full((12, 12, 3), (200, 120, 200), np.uint16)
    values[:bright_rows, :bright_rows] = 65535
    tifffile.imwrite("dim.tif", values)
    with pytest.raises(ValueError, match="uint16 array"):
        lmlt_arch.upscale("dim.tif")
    assert lmlt_arch.upscale(Image.open("dim.tif")).size == (48, 48)
    assert gap(cell_means(lmlt_arch.upscale(values), 4), values / 1) <= 0.5


@pytest.mark.parametrize("seed", range(12))
def test_any_result_of_any_network_averages_to_its_input(seed, monkeypatch):
    chance = np.random.default_rng(seed)
    height, width, scale = *chance.integers(1, 40, 2), int(chance.integers(2, 5))
    low = chance.choice([0, 200, 60_000])
    values = low + chance.integers(0, chance.choice([1, 30, 5000]), (height, width, seed % 4 + 1))
    values[chance.random(values.shape) < 0.02] = 65535
    values = values.astype(np.uint16)
    is_opaque = seed in (1, 3)
    if is_opaque:
        values[..., -1] = 65535
    model = lmlt_arch.load(checkpoint(scrambled(lmlt_arch.LMLT(8, 1, scale=scale))))
    whole = lmlt_arch.upscale(values, model)
    assert gap(cell_means(whole, scale), values / 1) <= 0.55
    assert not is_opaque or whole[..., -1].min() == 65535
    monkeypatch.setattr(measured, "BAND", 9)
    assert gap(lmlt_arch.upscale(values, model) / 1, whole / 1) <= 1  # bands leave no seam


def test_a_white_level_gives_the_networks_own_result(weights):
    values = micrograph(0)
    model = lmlt_arch.load(weights)
    expected = lmlt_arch.upscale(values / 4095, model) * 4095
    assert gap(lmlt_arch.upscale(values, model, white_level=4095) / 1, expected) < 0.6


def test_equal_channels_stay_equal(basicsr):
    source = sample("black_on_white.png")
    basicsr("upscale", source, "-o", "out.png")
    grey = pixels_of(source)
    with_alpha = np.dstack([grey, photo(*grey.shape[:2], 1)])
    for result in (pixels_of("out.png"), lmlt_arch.upscale(with_alpha)):
        assert result.shape[2] >= 3 and np.ptp(result[..., :3], axis=2).max() == 0
        assert result[..., 0].min() < 30 and result[..., 0].max() == 255


def test_12_bits_in_16_are_kept_and_score_as_they_would_at_full_range(basicsr):
    source = sample("twelve_in_16.tif")
    values = tifffile.imread(source)
    tifffile.imwrite("full.tif", (values * (65535 / 4095)).round().astype(np.uint16))
    weights = checkpoint(upscaler())
    scores = []
    for name, file in (("dim", source), ("full", "full.tif")):
        basicsr("prepare", file, "--out", name, "--scale", 2)
        text = basicsr(
            "test", "-opt", scoring_file(Path(name), weights, name=name, network_g=UPSCALER)
        )
        assert ("4095 is taken for white" in text) == (name == "dim")
        scores.append(scores_of(name)["scores"]["Held"]["psnr"])
    assert np.array_equal(read("dim/HR/twelve_in_16.png"), values)
    assert scores[0] == pytest.approx(scores[1], abs=0.02)
    assert scores_of("dim")["white_levels"] == {"Held": 4095}
    test = ("test", "-opt", scoring_file(Path("dim"), weights, network_g=UPSCALER), "--force_yml")
    assert "has values of 4080" in basicsr.refuses(*test, "datasets:test_1:white_level=1023")


def sets(basicsr, **whites):
    for name, levels in whites.items():
        Path(f"{name}_files").mkdir()
        for index, white in enumerate(levels):
            tifffile.imwrite(f"{name}_files/{index}.tif", micrograph(index, white))
        for flags in ([], ["--lmdb"]):
            basicsr("prepare", f"{name}_files", "--out", name, "--scale", 2, *flags)


def test_one_bright_image_outside_the_sample_sets_the_white_level(basicsr, monkeypatch):
    sets(basicsr, mixed=[1000, 16000, 1000])
    monkeypatch.setattr(base_dataset, "DECODED_FOR_TRAINING", 1)
    basicsr("train", "-opt", train_file(Path("mixed"), steps=1))
    assert saved()["training"]["white_level"] == 16383


def test_sets_that_suggest_different_white_levels_must_state_one(basicsr):
    sets(basicsr, bright=[4095, 4095], dim=[900])
    file = train_file(Path("bright"), steps=1, datasets__val=pairs(Path("dim"), "Held"))
    assert "datasets.val.white_level: this key is required" in basicsr.refuses(
        "check", "-opt", file
    )
    for command in ("train", "test"):
        basicsr(command, "-opt", file, "--force_yml", "datasets:train:white_level=4095")
    assert scores_of()["white_levels"] == {"Held": 4095}
    test = scoring_file(Path("dim"), "experiments/run/models/net_g_latest.pth")
    assert "white_level: this key is required" in basicsr.refuses("test", "-opt", test)


def test_an_older_run_on_12_bits_resumes_at_the_white_level_that_it_had(basicsr):
    sets(basicsr, dim=[4095, 4095])
    file = train_file(Path("dim"), steps=12)
    basicsr("train", "-opt", file, "--force_yml", "datasets:train:white_level=65535")
    unbroken = saved()
    states = Path("experiments/run/training_states")
    state = torch.load(states / "4.state")
    del state["lmlt_arch"]["settings"]
    torch.save(state, states / "4.state")
    shutil.copy(file, "experiments/run")
    for later in (["8.state", "12.state"], ["12.state"]):
        for name in later:
            (states / name).unlink()
        basicsr("train", "-opt", file, "--auto_resume")
        assert weight_gap(saved(), unbroken) == 0
