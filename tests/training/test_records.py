"""Checkpoints, states and scores tell what really ran."""

import shutil
from pathlib import Path

import cv2
import pytest
import torch
from analysis.test_report import rows
from helpers import (
    UPSCALER,
    checkpoint,
    gap,
    logged,
    logged_steps,
    pairs,
    pixels_of,
    saved,
    scores_of,
    scoring_file,
    train_file,
    tree,
    upscaler,
    weight_gap,
)

import lmlt_arch
from lmlt_arch.recipes.table import RECIPES

STATES = Path("experiments/run/training_states")
LATEST = "experiments/run/models/net_g_latest.pth"
RESUME = ("train", "-opt", "train.yml", "--auto_resume", "--force_yml", "num_gpu=0")


def stop_halfway(name="run"):
    for file in ("training_states/8.state", "models/net_g_8.pth", "models/net_g_latest.pth"):
        Path("experiments", name, file).unlink()


@pytest.fixture
def halfway(data, basicsr):
    """A run at iteration 4 of 8, on a copy of the data. Returns the weights that it would reach."""
    shutil.copytree(data, "data")
    basicsr(
        "train",
        "-opt",
        train_file(Path("data"), network_g=UPSCALER),
    )
    unbroken = saved()
    stop_halfway()
    return unbroken


def test_auto_resume_refuses_another_experiment_and_names_the_keys(halfway, basicsr):
    Path("few.txt").write_text("0.png\n1.png\n2.png\n3.png")
    before = tree("experiments")
    for edit, cause in {
        "manual_seed=4": "manual_seed was 3 and is now 4",
        "train:pixel_opt:type=MSELoss": "train.pixel_opt.type was L1Loss and is now MSELoss",
        "train:fft_opt=~": "train.fft_opt.type was FFTLoss",
        "train:optim_g:betas=[0.5,0.9]": "train.optim_g.betas",
        "network_g:drop_rate=0.5": "network_g.drop_rate",
        "datasets:train:gt_size=16": "datasets.train.gt_size",
        "datasets:train:use_rot=false": "datasets.train.use_rot",
        "datasets:train:batch_size=3": "total batch was 2 and is now 3",
        "datasets:train:meta_info_file=few.txt": "datasets.train.meta_info_file",
    }.items():
        assert cause in basicsr.refuses(*RESUME, edit)
    Path("data").rename("old")
    for file in Path("old/photos").iterdir():  # other pixels under the same names
        cv2.imwrite(str(file), 255 - cv2.imread(str(file)))
    basicsr("prepare", "old/photos", "--out", "data", "--lmdb", "--scale", 2, 4)
    basicsr("prepare", "old/photos", "--out", "data", "--scale", 2)
    assert "images of datasets.train have changed" in basicsr.refuses(*RESUME)
    assert tree("experiments") == before


def test_moved_data_and_spelled_out_defaults_are_the_same_experiment(halfway, basicsr):
    Path("data").rename("moved")
    Path("train.yml").write_text(Path("train.yml").read_text().replace("data/", "moved/"))
    same = ("network_g:ffn_scale=2", "train:warmup_iter=-1", "datasets:train:batch_size=2")
    log = basicsr(*RESUME, *same, "manual_seed=~", "logger:print_freq=2", "train:kernel=auto")
    assert "new experiment" not in log and "starts anew" not in log
    assert weight_gap(saved(), halfway) == 0 and saved()["training"] == halfway["training"]


@pytest.mark.parametrize(
    "edit", ["train:optim_g:lr=0.01", "train:pixel_opt:type=MSELoss"], ids=["allowed", "named"]
)
def test_an_edited_run_is_never_averaged_with_one_that_had_the_edit_all_along(
    edit, halfway, basicsr
):
    named = [f"path:resume_state={STATES}/4.state"] if "MSE" in edit else []
    assert logged_steps(basicsr(*RESUME, edit, *named)) == [5, 6, 7, 8]
    edited = saved()["training"]["experiment"]
    stop_halfway()
    basicsr(*RESUME, edit, *named)
    assert saved()["training"]["experiment"] == edited != halfway["training"]["experiment"]
    basicsr(*RESUME, edit, "name=other", "manual_seed=4")
    for name in ("run", "other"):
        basicsr("test", "-opt", f"experiments/{name}/train.yml")
    assert [row["Source"] for row in rows(basicsr)] == ["measured"] * 2


@pytest.mark.parametrize(
    "edit", ["datasets:val:meta_info_file=one.txt", "val:metrics:psnr:crop_border=9"]
)
def test_another_validation_starts_a_new_best_score(edit, halfway, basicsr):
    Path("one.txt").write_text("0.png")
    best = saved(step="best")
    state = torch.load(STATES / "4.state")
    best["best"]["val"] = 99.0
    state["lmlt_arch"]["best"] = {"Held": {"psnr": {"better": "higher", "val": 99.0, "iter": 4}}}
    torch.save(best, "experiments/run/models/net_g_best.pth")
    torch.save(state, STATES / "4.state")
    assert "Best: 99.0" in basicsr(*RESUME) and saved(step="best")["best"]["val"] == 99
    stop_halfway()
    log = basicsr(*RESUME, edit)
    assert "Best: 99.0" not in log and "starts anew" in log
    assert saved(step="best")["best"]["val"] == pytest.approx(max(logged(log, "# psnr")), abs=1e-4)
    (kept,) = Path("experiments/run/models").glob("net_g_best_archived_*.pth")
    assert torch.load(kept)["best"]["val"] == 99
    assert saved()["training"] == halfway["training"]


@pytest.mark.parametrize("form", [[], ["--lmdb"], ["--tiles"]])
def test_a_list_picks_the_images_of_any_form(form, data, basicsr):
    shutil.copytree(data / "photos", "photos")
    Path("photos/5.png").rename("photos/my #5.png")
    basicsr("prepare", "photos", "--out", "set", "--scale", 2, *form)
    Path("list.txt").write_text(
        "# held out\n\n1.png  # sharp\n#2.png\nmy #5.png\n3.png (48,60,3)\n"
    )
    section = pairs(Path("set"), "Held", lmdb=bool(form)) | {"meta_info_file": "list.txt"}
    file = scoring_file(
        data,
        checkpoint(upscaler()),
        network_g=UPSCALER,
        datasets__test_1=section,
        val__save_img=True,
    )
    basicsr("test", "-opt", file)
    assert sorted(path.name[0] for path in tree("results/run/visualization")) == ["1", "3", "m"]
    Path("list.txt").write_text("1.png\n9.png")
    assert "list.txt lists 9.png" in basicsr.refuses("check", "-opt", file)


def test_a_known_metric_has_its_direction_and_another_must_state_it(custom, data, basicsr):
    custom(
        """
        @METRIC_REGISTRY.register()
        def calculate_rmse(img, img2):
            return float(((img / 1 - img2) ** 2).mean() ** 0.5)

        @METRIC_REGISTRY.register()
        def calculate_mine(img, img2):
            return 0.0
        """
    )
    file = train_file(data, val__metrics={"error": {"type": "calculate_rmse"}})
    scores = logged(basicsr("train", "-opt", file), "# error")
    assert scores[0] > scores[1] == pytest.approx(saved(step="best")["best"]["val"], abs=1e-4)
    forced = ("check", "-opt", file, "--force_yml", "val:metrics:error:type=calculate_mine")
    assert "val.metrics.error.better: this key is required" in basicsr.refuses(*forced)
    basicsr(*forced, "val:metrics:error:better=lower")


def test_mean_and_std_are_undone_wherever_the_weights_go(data, basicsr):
    mean = [0.5, 0.4, 0.3]
    std = [0.5, 0.25, 0.5]
    start = {"network_g": UPSCALER}
    weights = checkpoint(upscaler())
    basicsr("test", "-opt", scoring_file(data, weights, name="plain", **start))
    plain = scores_of("plain")["scores"]["Held"]["psnr"]
    start_taught = start | {
        "steps": 1,
        "path__pretrain_network_g": weights,
        "train__optim_g__lr": 1e-9,
        "train__losses": [{"type": "L1Loss", "name": "taught", "teacher": "LMLT_Tiny_photo_x2"}],
    }
    log = basicsr("train", "-opt", train_file(data, name="unit", **start_taught))
    taught = logged(log, "l_taught")[0]
    file = train_file(data, datasets__train__mean=mean, datasets__train__std=std, **start_taught)
    log = basicsr("train", "-opt", file)
    # This network is linear, so a normalization that is undone changes only its border.
    assert logged(log, "# psnr")[-1] == pytest.approx(plain, abs=0.05) and plain > 30
    assert taught / max(std) < logged(log, "l_taught")[0] < taught / min(std)
    basicsr("test", "-opt", scoring_file(data, LATEST, val__save_img=True, **start))
    assert scores_of()["scores"]["Held"]["psnr"] == pytest.approx(plain, abs=0.05)

    expected = pixels_of("results/run/visualization/Held/0x2_run.png") / 1
    basicsr("export", "--weights", LATEST, "-o", "exported.safetensors")
    torch.save({"params_ema": saved()["params_ema"]}, older := LATEST.replace("latest", "1"))
    small = pixels_of(data / "LR_bicubic/X2/0x2.png")
    models = [
        LATEST,
        "exported.safetensors",
        older,
        lmlt_arch.load(shutil.copy(older, "."), opt=file),
    ]
    assert all(gap(lmlt_arch.upscale(small, model) / 1, expected) <= 1 for model in models)
    assert gap(lmlt_arch.upscale(small, weights) / 1, expected) > 10
    other = ("--force_yml", "datasets:val:mean=[0.1]")
    assert "takes images with mean" in basicsr.refuses("check", "-opt", file, *other)


def test_an_older_runs_scores_of_normalized_images_do_not_count(data, basicsr):
    basicsr("train", "-opt", train_file(data, datasets__train__mean=[0.5]))
    stop_halfway()
    state = torch.load(STATES / "4.state")
    del state["lmlt_arch"]["settings"]
    torch.save(state, STATES / "4.state")
    assert "starts anew" in basicsr(*RESUME)


@pytest.mark.slow
def test_only_a_whole_benchmark_and_a_finished_run_stand_beside_the_paper(data, basicsr):
    Path("five.txt").write_text("".join(f"{index}.png\n" for index in range(5)))
    Path("one.txt").write_text("0.png")
    changes = {"datasets__val__name": "Set5", "datasets__val__meta_info_file": "five.txt"}
    file = train_file(data, network_g=RECIPES["LMLT_Tiny_x2"].network_g, **changes)
    basicsr("train", "-opt", file)

    def report(*forced):
        text = basicsr("test", "-opt", file, "--force_yml", "num_gpu=0", *forced)
        found = rows(basicsr)
        assert ("Paper PSNR" in text) == (len(found) == 2)
        return found

    best = "path:pretrain_network_g=experiments/run/models/net_g_best.pth"
    assert [row["Source"] for row in report(best)] == ["measured", "paper"]
    (row,) = report("datasets:val:meta_info_file=one.txt")
    assert "Set5 PSNR" not in row and row["Set5 (1 of 5 images) PSNR"]
    stop_halfway()
    for forced in ([], [best]):
        assert [row["Source"] for row in report(*forced)] == [
            "measured, unfinished: 4 of 8 iterations"
        ]


def test_a_test_that_fails_leaves_the_last_one_in_the_report(data, basicsr, monkeypatch):
    file = train_file(data, steps=1)
    basicsr("train", "-opt", file)
    basicsr("test", "-opt", file)
    basicsr("test", "-opt", file, "--force_yml", "val:metrics:psnr:crop_border=9")
    before = rows(basicsr)
    with monkeypatch.context() as patch:
        patch.setattr("lmlt_arch.training.scores.record", lambda *_: 1 / 0)
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                basicsr("test", "-opt", file)
    assert rows(basicsr) == before and "has not finished" in basicsr("report")
    shutil.rmtree("results/run")
    assert "no finished test" in basicsr.refuses("report")


def test_pairs_of_different_images_are_refused_unless_they_are_meant(data, basicsr):
    shutil.copytree(data, "data")
    shutil.copy("data/LR_bicubic/X2/0x2.png", "data/LR_bicubic/X2/1x2.png")
    check = ("check", "-opt", train_file(Path("data")))
    assert "1x2.png (another image)" in basicsr.refuses(*check)
    assert "Warning" not in basicsr(
        *check, "--force_yml", "datasets:val:allow_mismatched_pairs=true"
    )


def test_keep_checkpoints_leaves_the_users_copies(halfway, basicsr):
    models = Path("experiments/run/models")
    copies = ["net_g_keep_4.pth", "net_mine_4.pth"]
    for name in copies:
        shutil.copy(models / "net_g_4.pth", models / name)
    basicsr(*RESUME, "logger:keep_checkpoints=1")
    assert sorted(path.name for path in models.glob("*_4.pth")) == copies
