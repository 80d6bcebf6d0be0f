"""Pairs as cameras deliver them: in subfolders, with other names, and misaligned."""

import itertools
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from basicsr.metrics import calculate_psnr
from helpers import logged, pairs, photo, pixels_of, save_image, scores_of, scoring_file, train_file
from samples import sample

from lmlt_arch.common.errors import UserError
from lmlt_arch.data.bicubic import bicubic_upscale, downscale
from lmlt_arch.data.naming import Templates, pair_up
from lmlt_arch.data.readers import FolderReader, LmdbReader


def paired(files, lq="lq", templates=("{}", "{}"), scale=4):
    for file in files.split():
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).touch()
    gt = FolderReader(Path("gt"))
    return pair_up(gt, gt.keys(), FolderReader(Path(lq)), Templates(*templates), scale)


@pytest.mark.parametrize(
    ("files", "lq", "expected"),
    [
        ("gt/a/1.png gt/b/1.png lq/a/1.jpg lq/b/1.jpg", "lq", "a/1.png:a/1.jpg b/1.png:b/1.jpg"),
        ("gt/a/1.png gt/b/2.png lq/1.png lq/2.png", "lq", "a/1.png:1.png b/2.png:2.png"),
        ("gt/1H.PNG gt/1L.PNG gt/2H.PNG gt/2L.PNG", "gt", "1H.PNG:1L.PNG 2H.PNG:2L.PNG"),
        ("gt/1H.png gt/2H.png lq/1L.png lq/2L.png", "lq", "1H.png:1L.png 2H.png:2L.png"),
        ("gt/n/1_HR.png gt/n/1_LR4.png gt/n/1_LR2.png", "gt", "n/1_HR.png:n/1_LR4.png"),
        (
            "gt/1.png gt/10.png lq/1x4.png lq/10x4.png lq/1x2.png lq/10x2.png",
            "lq",
            "1.png:1x4.png 10.png:10x4.png",
        ),
        ("gt/a.png gt/ax4.png", "gt", "a.png:ax4.png"),
        (
            "gt/girl.png gt/fish.png lq/girl.png lq/fish.png",
            "lq",
            "fish.png:fish.png girl.png:girl.png",
        ),
        ("gt/a.png gt/old/b.png lq/a.png", "lq", "a.png:a.png"),
    ],
)
def test_names_are_paired(files, lq, expected):
    assert paired(files, lq) == dict(pair.split(":") for pair in expected.split())


@pytest.mark.parametrize(
    ("files", "lq", "message"),
    [
        ("gt/1H.png gt/1L.png gt/2H.png gt/2L.png gt/3H.png", "gt", "no input for 3H.png"),
        (" ".join(f"gt/{s}/1_HR.png gt/{s}/1_LR{s}.png" for s in "234"), "gt", "no one ending"),
        ("gt/a/1.png gt/b/1.png lq/a/1.png", "lq", "no input for b/1.png"),
        ("gt/a/1.png gt/b/1.png lq/1.png", "lq", "a/1.png and b/1.png would share"),
        ("gt/1.png lq/1_blur.png lq/1_noisy.png", "lq", "'{}_blur' or '{}_noisy'. Say which"),
    ],
)
def test_doubtful_names_are_refused(files, lq, message):
    with pytest.raises(UserError, match=message):
        paired(files, lq)


def test_templates_name_both_images():
    found = paired("gt/sharp_1.png gt/soft_1.png", "gt", ("sharp_{}", "soft_{}"))
    assert found == {"sharp_1.png": "soft_1.png"}


def test_a_set_in_subfolders_trains_and_every_result_is_saved(data, basicsr):
    for seed, camera in enumerate("ab"):
        gt = photo(40, 40, seed=seed)
        save_image(gt, f"set/{camera}/001H.png")
        save_image(downscale(gt, 2), f"set/{camera}/001L.png")
    section = {"name": "City", "dataroot_gt": "set", "dataroot_lq": "set"}
    train = section | {"gt_size": 32, "batch_size": 2, "num_worker_per_gpu": 0}
    file = train_file(data, datasets={"train": train, "val": section}, val__save_img=True)
    log = basicsr("train", "-opt", file)
    assert len(list(Path("experiments/run/visualization").glob("*/001L/001L_8.png"))) == 2
    gts = [pixels_of(f"set/{camera}/001H.png")[..., ::-1] for camera in "ab"]
    bicubic = [
        calculate_psnr(bicubic_upscale(downscale(gt, 2), 2), gt, 2, "HWC", True) for gt in gts
    ]
    assert log.count("scores psnr") == 1 < log.count("Validation City")
    stated = float(log.partition("bicubic upscaling scores psnr ")[2].split(".\n")[0])
    assert stated == pytest.approx(np.mean(bicubic), abs=0.1)
    save_image(gt, "set/a/002L.png")
    Path("set/b/002H.dng").touch()
    text = basicsr("check", "-opt", file)
    assert "Skipped a/002L.png" in text and "set/b/002H.dng" in text
    assert "Skipped a/002L.png" in basicsr("prepare", "set", "--inputs", "set", "--out", "fast")
    assert LmdbReader(Path("fast/HR.lmdb")).keys() == ["a_001H", "b_001H"]


def test_a_stale_list_is_blamed(data, weights, basicsr):
    save_image(photo(40, 40), "gt/new.png")
    section = pairs(data) | {"dataroot_gt": "gt", "meta_info_file": "list.txt"}
    file = scoring_file(data, weights, network_g=None, datasets={"test_1": section})
    for name in ("gone.png", "new.png"):
        Path("list.txt").write_text(name)
        text = basicsr.refuses("test", "-opt", file)
        assert "list.txt lists" in text and name in text


def test_a_validation_set_with_a_benchmarks_name_is_scored_once_or_kept_apart(data, basicsr):
    benchmark = shutil.copytree(data, Path("datasets/benchmark/Own").absolute())
    file = train_file(data, steps=1, datasets__val=pairs(benchmark, "Own"))
    basicsr("train", "-opt", file)
    basicsr("test", "-opt", file)
    assert list(scores_of()["scores"]) == ["Own"]
    basicsr("test", "-opt", file, "--force_yml", f"datasets:val={pairs(data, 'Own', lmdb=True)}")
    assert list(scores_of()["scores"]) == ["Own", "Own (validation)"]
    assert logged(basicsr("test", "-opt", file), "# psnr")


def shot(scene, scale, zoom, angle, shift, gain):
    """What a second camera sees, with its own noise."""
    height, width = scene.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), angle, zoom)
    matrix[:, 2] += shift
    moved = cv2.warpAffine(
        scene, matrix, (width, height), flags=cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT
    )
    white = np.iinfo(scene.dtype).max
    ideal = (np.atleast_3d(moved) * gain + 0.02 * white).round().astype(scene.dtype)
    noise = np.random.default_rng(0).normal(0, white / 255, downscale(ideal, scale).shape)
    return (downscale(ideal, scale) + noise).clip(0, white).round().astype(scene.dtype)


@pytest.mark.parametrize("seed", range(4))
def test_a_pair_is_registered_and_its_colours_are_matched(seed, basicsr):
    chance = np.random.default_rng(seed)
    scale = (1, 2, 3, 4)[seed]
    is_grey = seed == 1
    size = chance.integers(90, 120, 2)
    scene = cv2.resize(
        photo(*size, seed=seed), None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC
    )
    scene = scene[..., :1].astype(np.uint16) * 257 if is_grey else scene
    move = chance.uniform(0.93, 1.07), chance.uniform(-3, 3), chance.uniform(3, 8, 2) * scale
    lq = shot(scene, scale, *move, chance.uniform(0.75, 0.9, scene.shape[2]))[: -1 - seed]
    Path("in").mkdir()
    cv2.imwrite("in/1H.png", scene), cv2.imwrite("in/1L.png", lq)
    command = ("prepare", "in", "--inputs", "in", "--out", "out")
    text = basicsr(*command, "--register", "--match-colours")
    assert "Registration moved" in text and "Colour matching changed" in text and "1H.png" in text
    gt, kept = (
        LmdbReader(Path(f"out/{n}.lmdb")).read("1H").pixels for n in ("HR", f"LR_bicubic_X{scale}")
    )
    error = (downscale(gt, scale) / 1 - kept) * 255 / np.iinfo(gt.dtype).max
    assert kept.size > 0.55 * lq.size and np.sqrt(np.mean(error**2)) < 1.6  # the noise is 1
    assert abs(error[[0, -1]]).mean() < 2 and abs(error[:, [0, -1]]).mean() < 2
    assert (
        cv2.matchTemplate(np.float32(lq[..., ::-1]), np.float32(kept), cv2.TM_SQDIFF_NORMED).min()
        < 1e-6
    )


def test_a_pair_that_cannot_be_registered_is_named_and_left_out(basicsr):
    scene = photo(100, 100)
    flat = np.full((100, 100, 3), 128, np.uint8)
    for name, gt, lq in (
        ("a", scene, scene),
        ("b", scene, photo(100, 100, seed=1)),
        ("c", flat, flat),
    ):
        save_image(gt, f"gt/{name}.png"), save_image(lq, f"lq/{name}.png")
    text = basicsr.refuses("prepare", "gt", "--inputs", "lq", "--out", "out", "--register")
    assert "Cannot register gt/b.png" in text and "Cannot register gt/c.png" in text
    assert LmdbReader(Path("out/HR.lmdb")).keys() == ["a"] and "a median of 0.00 pixels" in text
    assert "needs --inputs" in basicsr.refuses("prepare", "gt", "--out", "b", "--register")


def prepared_pair(basicsr, gt, lq, *flags):
    """Returns the command's text, and the new ground truth, input and scale."""
    for folder, file in (("gt", gt), ("lq", lq)):
        Path(folder).mkdir(exist_ok=True)
        shutil.copyfile(file, f"{folder}/a{Path(file).suffix}")
    text = basicsr("prepare", "gt", "--inputs", "lq", "--out", "out", *flags)
    (inputs,) = Path("out").glob("LR_*")
    gt, lq = (LmdbReader(root).read("a").pixels for root in (Path("out/HR.lmdb"), inputs))
    return text, gt, lq, len(gt) // len(lq)


def luma_psnr(a, b):
    """The sample pairs are JPEG files, whose colours are coarse."""
    return calculate_psnr(a[..., ::-1], b[..., ::-1], 0, test_y_channel=True)


def sample_pair(name, suffix="jpg"):
    return sample(f"{name}_hr.{suffix}"), sample(f"{name}_lr.{suffix}")


def test_a_zoom_pair_of_equal_sizes_gets_the_scale_of_its_zoom(basicsr):
    _, gt, lq, scale = prepared_pair(basicsr, *sample_pair("zoom_pair"), "--register")
    assert scale == 2 and luma_psnr(downscale(gt, 2), lq) > 34
    command = ("prepare", "gt", "--inputs", "lq", "--out", "x4", "--register", "--scale", 4)
    assert "only 2 times as large" in basicsr.refuses(*command)


def test_lens_distortion_is_corrected_to_the_corners(basicsr):
    text, gt, lq, _ = prepared_pair(basicsr, *sample_pair("lens_pair"), "--register")
    reduced = downscale(gt, 2)
    assert "Warning" not in text and luma_psnr(reduced, lq) > 34
    criteria = (cv2.TERM_CRITERIA_COUNT, 30, 0)
    for rows, columns in itertools.product((slice(60), slice(-60, None)), repeat=2):
        corners = (np.float32(image[rows, columns].mean(2)) for image in (lq, reduced))
        start = np.eye(2, 3, dtype=np.float32)
        _, found = cv2.findTransformECC(*corners, start, cv2.MOTION_TRANSLATION, criteria)
        assert 2 * np.hypot(*found[:, 2]) < 0.4


def test_parallax_that_remains_is_named(basicsr):
    scene = cv2.resize(photo(160, 160), None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    moved = scene.copy()
    moved[100:240, 100:240] = scene[100:240, 104:244]
    files = save_image(scene, "a.png"), save_image(downscale(moved, 2), "b.png")
    text, *_ = prepared_pair(basicsr, *files, "--register")
    assert "parts of gt/a.png are still more than a pixel off" in text


@pytest.mark.parametrize("flags", [["--register"], ["--register", "--match-colours"]])
def test_saturated_12_bit_pairs_keep_their_white_level(flags, basicsr):
    _, gt, _, _ = prepared_pair(basicsr, *sample_pair("saturated_12", "png"), *flags)
    assert gt.max() == 4095


@pytest.mark.parametrize("white", [255, 1023, 65535])
def test_colours_are_matched_as_well_in_dim_data(white, basicsr):
    scene = photo(120, 120) / 255 * white
    cv2.imwrite("a.png", (scene * 0.5).round().astype(np.uint16))
    tinted = (scene * (0.9, 0.7, 0.6) + 0.05 * white).round().astype(np.uint16)
    cv2.imwrite("b.png", downscale(tinted, 2))
    _, gt, _, _ = prepared_pair(basicsr, "a.png", "b.png", "--match-colours")
    assert np.abs(gt[..., ::-1] / 1 - tinted).mean() < 0.5 + 0.003 * white
