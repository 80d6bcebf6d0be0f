import json
import shutil
from pathlib import Path

import pytest
import skimage
from helpers import logged, logged_steps, pairs

from lmlt_arch.data.prepare import prepare
from lmlt_arch.engine.cpu import native

MEASURED = {
    "LMLT_Tiny_x2": {"Set5": (37.9951, 0.9606), "Set14": (33.5913, 0.9182)},
    "LMLT_Tiny_x3": {"Set5": (34.3599, 0.9269), "Set14": (30.3837, 0.8428)},
    "LMLT_Tiny_x4": {"Set5": (32.1873, 0.8946), "Set14": (28.6496, 0.7824)},
    "ESCANet_Base_x3": {"Set5": (34.5002, 0.9279), "Set14": (30.4784, 0.8443)},
}


@pytest.fixture
def stocked(basicsr, published_weights, benchmarks):
    basicsr("init", ".")
    shutil.copytree(benchmarks, "datasets/benchmark")
    for file in published_weights.iterdir():
        shutil.copy(file, "experiments/pretrained_models")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Real ones, which come with scikit-image, as options for a shipped training file."""
    out = tmp_path_factory.mktemp("photos")
    folder = Path(skimage.__file__).parent / "data"
    names = ["rocket.jpg", "ihc.png", "coffee.png", "astronaut.png", "microaneurysms.png"]
    prepare([folder / name for name in names], out, [2], as_lmdb=True)
    prepare([folder / "chelsea.png"], out, [2], as_lmdb=False)
    roots = {"train": pairs(out, lmdb=True), "val": pairs(out)}
    return [f"datasets:{s}:{k}={v}" for s in roots for k, v in roots[s].items() if "root" in k]


def scores(name):
    return json.loads(Path("results", name, "scores.json").read_text())["scores"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MEASURED)
def test_published_scores(name, stocked, basicsr):
    log = basicsr("test", "-opt", f"options/test_{name}.yml")
    for dataset, (psnr, ssim) in MEASURED[name].items():
        assert scores(name)[dataset]["psnr"] == pytest.approx(psnr, abs=0.003)
        assert scores(name)[dataset]["ssim"] == pytest.approx(ssim, abs=1e-4)
    assert "WARNING: Skipping Manga109" in log and "[params_ema]" in log
    assert ("Paper PSNR" in log) == name.startswith("LMLT")
    assert len(list(Path("results", name, "visualization", "Set5").iterdir())) == 5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LMLT_Tiny_x4", "ESCANet_Base_x3"])
def test_bfloat16_costs_at_most_a_hundredth_of_a_decibel(name, stocked, basicsr):
    forced = ["val:precision=bfloat16", "val:save_img=false"]
    log = basicsr("test", "-opt", f"options/test_{name}.yml", "--force_yml", *forced)
    assert ("in bfloat16" in log) == native.chosen().has_bfloat16
    for dataset, (psnr, _) in MEASURED[name].items():
        assert scores(name)[dataset]["psnr"] > psnr - 0.01


@pytest.mark.slow
@pytest.mark.parametrize("size", ["LMLT_Tiny", "ESCANet_Base"])
def test_validation_rises_on_real_photos(size, photos, basicsr):
    basicsr("init", ".")
    short = ["network_g:n_blocks=2", "datasets:train:batch_size_per_gpu=1", "val:val_freq=20"]
    short += ["train:total_iter=60", "train:scheduler:periods=[60]"]
    log = basicsr("train", "-opt", f"options/train_{size}_x2.yml", "--force_yml", *photos, *short)
    first, second, third = logged(log, "# psnr")
    assert first < second < third
    assert "images are smaller than gt_size 128 and left out" in log


@pytest.mark.slow
def test_the_large_recipe_takes_real_steps(photos, basicsr):
    basicsr("init", ".")
    short = ["datasets:train:batch_size_per_gpu=1", "train:total_iter=2", "logger:print_freq=1"]
    log = basicsr(
        "train", "-opt", "options/train_LMLT_Large_x2.yml", "--force_yml", *photos, *short
    )
    assert logged_steps(log) == [1, 2] and len(logged(log, "l_freq")) == 2
    assert "1,268,076" in log
