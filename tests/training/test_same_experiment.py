"""A resumed run knows its files by their content, and its arguments by their values."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import (
    UPSCALER,
    checkpoint,
    pairs,
    photo,
    pixels_of,
    random_backbone,
    random_resnet,
    save_image,
    saved,
    train_file,
    tree,
    upscaler,
    weight_gap,
)
from training.test_records import RESUME, stop_halfway

from lmlt_arch.data.bicubic import downscale

CHECK = ("check", *RESUME[1:])


def stopped(basicsr, data, **changes):
    """Leaves a run at iteration 4 of 8, and returns the checkpoint that it would end on."""
    basicsr("train", "-opt", train_file(data, **changes))
    unbroken = saved()
    stop_halfway()
    return unbroken


def assert_goes_on(basicsr, unbroken, *forced):
    log = basicsr(*RESUME, *forced)
    assert "new experiment" not in log and "starts anew" not in log
    assert weight_gap(saved(), unbroken) == 0 and saved()["training"] == unbroken["training"]
    stop_halfway()


def test_starting_weights_are_known_by_their_content(data, basicsr):
    start = checkpoint(upscaler(), "start.pth")
    unbroken = stopped(basicsr, data, network_g=UPSCALER, path__pretrain_network_g=start)
    before = tree("experiments")
    for name in (checkpoint(upscaler(), "other.pth"), "mistyped.pth"):
        text = basicsr.refuses(*RESUME, f"path:pretrain_network_g={name}")
        assert f"path.pretrain_network_g was start.pth and is now {name}" in text
    Path(start).rename("moved.pth")
    shutil.copy("other.pth", start)
    assert "path.pretrain_network_g holds other weights" in basicsr.refuses(*RESUME)
    assert tree("experiments") == before
    Path(start).unlink()
    for name in (start, "moved.pth", "~"):
        assert_goes_on(basicsr, unbroken, f"path:pretrain_network_g={name}")


def test_a_run_from_random_weights_does_not_resume_as_fine_tuning(data, basicsr):
    stopped(basicsr, data, network_g=UPSCALER)
    forced = f"path:pretrain_network_g={checkpoint(upscaler())}"
    assert "path.pretrain_network_g" in basicsr.refuses(*RESUME, forced)
    named = (forced, "name=branch", "path:resume_state=experiments/run/training_states/4.state")
    basicsr(*RESUME, *named, "logger:save_checkpoint_freq=2")
    stop_halfway("branch")
    assert "iter: 6" in basicsr(*RESUME, *named)


def test_a_teacher_is_known_by_its_weights(data, basicsr):
    teacher = upscaler()
    losses = [{"type": "L1Loss", "teacher": checkpoint(teacher, "teacher.pth")}]
    unbroken = stopped(basicsr, data, train__losses=losses)
    safetensors.torch.save_file(teacher.state_dict(), "same.safetensors")
    for name in ("./teacher.pth", "same.safetensors"):
        assert_goes_on(basicsr, unbroken, f"train:losses:0:teacher={name}")
    checkpoint(upscaler(), "teacher.pth")
    assert "train.losses.0.teacher holds other weights" in basicsr.refuses(*RESUME)


@pytest.mark.slow
def test_a_backbone_may_move_but_not_change(data, basicsr):
    random_resnet("resnet18.pth")
    random_backbone("alexnet", "alexnet.pth")
    loss = {"type": "ResNetFeatureLoss", "backbone": "resnet18.pth"}
    metric = {"type": "calculate_lpips", "backbone": "alexnet.pth"}
    Path("one.txt").write_text("0.png")
    unbroken = stopped(
        basicsr,
        data,
        train__losses=[loss],
        val__metrics={"lpips": metric},
        datasets__val__meta_info_file="one.txt",
    )
    Path("moved").mkdir()
    for name in ("resnet18.pth", "alexnet.pth"):
        Path(name).rename(f"moved/{name}")
    moved = ("train:losses:0:backbone=moved", "val:metrics:lpips:backbone=moved")
    assert_goes_on(basicsr, unbroken, *moved)
    random_resnet("moved/resnet18.pth")
    assert "train.losses.0.backbone holds other weights" in basicsr.refuses(*RESUME, *moved)


@pytest.mark.parametrize("is_spelt_at_first", [False, True])
def test_the_defaults_of_classes_may_be_spelt_out(is_spelt_at_first, data, basicsr):
    spelt = (
        "train:optim_g:eps=1e-8",
        "train:optim_g:weight_decay=0.0",
        "train:pixel_opt:reduction=mean",
        "train:pixel_opt:loss_weight=1",
        "train:scheduler:restart_weights=[1]",
        "val:metrics:psnr:input_order=HWC",
        "datasets:train:gt_zoom=1",
        "datasets:train:damage:jpeg:probability=1",
    )
    section = {"name": "Photos", "type": "DamagedPhotoDataset", "dataroot_gt": str(data / "HR")}
    section |= {"gt_size": 32, "batch_size": 2, "num_worker_per_gpu": 0}
    train_file(data, datasets__train=section | {"damage": {"jpeg": {"quality": [30, 90]}}})
    basicsr(*RESUME, *(spelt if is_spelt_at_first else ()))
    unbroken = saved()
    stop_halfway()
    assert_goes_on(basicsr, unbroken, *(() if is_spelt_at_first else spelt))
    for edit in ("train:optim_g:eps=1e-6", "datasets:train:damage:jpeg:probability=0.5"):
        assert edit.partition("=")[0].replace(":", ".") in basicsr.refuses(*CHECK, edit)


@pytest.mark.parametrize("suffix", ["png", "bmp"])
def test_an_edit_to_any_one_image_of_a_folder_is_seen(suffix, data, basicsr):
    for index in range(40):
        gt = photo(32, 32, seed=index)
        save_image(gt, f"set/HR/{index:02}.{suffix}")
        save_image(downscale(gt, 2), f"set/LR_bicubic/X2/{index:02}x2.{suffix}")
    section = pairs(Path("set")) | {"gt_size": 32, "batch_size": 2, "num_worker_per_gpu": 0}
    stopped(basicsr, data, datasets__train=section)
    edited = f"set/LR_bicubic/X2/07x2.{suffix}"
    save_image(pixels_of(edited) // 2, edited)
    assert "The images of datasets.train have changed" in basicsr.refuses(*RESUME)


SCHEDULE_FREE = """
from schedulefree import AdamWScheduleFree

class StartsInTraining(AdamWScheduleFree):
    def __init__(self, params, **settings):
        super().__init__(params, **settings)
        self.defaults["train_mode"] = True
        self.train()
"""


@pytest.mark.parametrize("kind", ["AdamWScheduleFree", "StartsInTraining"])
def test_a_schedule_free_run_scores_and_saves_its_average(kind, custom, data, basicsr):
    custom(SCHEDULE_FREE)
    changes = {
        "train__optim_g": {"type": kind, "lr": 0.01},
        "train__scheduler": None,
        "train__ema_decay": 0,
    }
    unbroken = stopped(basicsr, data, **changes)
    state = torch.load("experiments/run/training_states/4.state")
    iterates = [each["z"] for each in state["optimizers"][0]["state"].values()]
    trained = state["lmlt_arch"]["training_weights"]
    for x, y, z in zip(saved(step=4)["params"].values(), trained, iterates, strict=True):
        assert torch.allclose(0.9 * x + 0.1 * z, y, atol=1e-6) and not torch.equal(x, y)

    assert_goes_on(basicsr, unbroken)
    rarely = ("name=rarely", "val:val_freq=100", "logger:save_checkpoint_freq=100")
    assert "does not decay" in basicsr(*RESUME, *rarely)
    assert weight_gap(saved("rarely"), unbroken) == 0
    tested = basicsr("test", "-opt", "train.yml", "--force_yml", "name=rarely")
    assert f"psnr: {saved('rarely', 'best')['best']['val']:.4f}" in tested
