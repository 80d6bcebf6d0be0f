import os
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import (
    BASICSR,
    checkpoint,
    pairs,
    photo,
    save_image,
    saved,
    scoring_file,
    train_file,
    tree,
    weight_gap,
)

from lmlt_arch import LMLT, ESCANet
from lmlt_arch.data import writers
from lmlt_arch.training import Request, dry_run
from lmlt_arch.training.plan import planned

REFUSALS = {
    "train:total_itr=5": "Did you mean total_iter?",
    "network_g:n_block=2": "Did you mean n_blocks?",
    "network_g:dim=eight": "network_g.dim",
    "network_g:esab=no_thanks": "network_g.esab",
    "network_g:dim=7": "even dim",
    "network_g:type=ESCANET": "Did you mean ESCANet?",
    "model_type=SRModle": "Did you mean SRModel?",
    "datasets:train:use_rotate=true": "Did you mean use_rot?",
    "datasets:vall={name: a}": "Did you mean val?",
    "datasets:train:batch_size_per_gpu=0": "datasets.train.batch_size_per_gpu",
    "train:optim_g:beta=[0.9, 0.9]": "Did you mean betas?",
    "train:optim_g:lr=fast": "train.optim_g.lr",
    "train:optim_g:lr=-1": "train.optim_g.lr",
    "train:optim_g:type=Adamw": "Did you mean AdamW?",
    "train:scheduler:restart_weights=[1, 1]": "train.scheduler",
    "train:fft_opt:weight=1": "Did you mean loss_weight?",
    "train:pixel_opt:reduction=none_": "train.pixel_opt",
    "train:total_iter=2.5": "train.total_iter",
    "train:total_iter=true": "train.total_iter",
    "train:total_iter=9": "periods end at 8",
    "train:precision=half": "train.precision",
    "val:metrics:psnr:test_y_chanel=true": "Did you mean test_y_channel?",
    "val:metrics:psnr:crop_border=30": "val.metrics.psnr",
    "val:val_freq=~": "val.val_freq",
    "scale=4": "upscaling_factor upscales by 2",
    "datasets:train:gt_size=128": "larger than every image",
    "datasets:train:gt_size=33": "not a multiple of scale",
    "datasets:train:batch_size_per_gpu=9": "fewer than a batch of 9",
    "datasets:val:filename_tmpl={}_small": "filename_tmpl",
    "datasets:val:dataroot_gt=.": "no images",
    "name=/tmp": "plain folder name",
    "name=..": "plain folder name",
    "name=pretrained_models": "downloaded weights",
    "path:resume_state=gone.state": "gone.state",
    "path:pretrain_network_g=experiments/run/net.pth": "moves",
    "datasets:train:color=y": "one channel",
    "datasets:val:color=y": "one channel",
    "datasets:train:mean=[0.5, 0.5]": "one for each of 3 channels",
    "datasets:val:mean=[0.5, 0.5]": "The dry run's validation on datasets.val failed",
    "datasets:train:std=[1, 0, 1]": "datasets.train.std",
    "datasets:train:std=[1e-44]": "l_pix is not finite",
    "train:scheduler={type: MultiStepLR, milestones: [100,000, 200,000]}": "not 100,000",
    "train:scheduler={type: MultiStepLR, milestones: [4], gamma: -0.5}": "train.scheduler.gamma",
    "train:scheduler:periods=[500,000]": "not 100,000",
    "train:scheduler:eta_min=-1e-5": "train.scheduler.eta_min",
    "train:scheduler:restart_weights=[-1]": "train.scheduler.restart_weights",
    "val:metrics:psnr:crop_border=-2": "val.metrics.psnr.crop_border",
    "network_g:dim=1000000": "past the limit",
    "network_g:n_blocks=100000000": "past the limit",
    "network_g:upscaling_factor=100000": "past the limit",
    "network_g={type: EDSR, num_in_ch: 3, num_out_ch: 3, num_feat: 20000}": "past the limit",
    "datasets:train:gt_size=1000000000": "larger than every image",
    "datasets:train:batch_size_per_gpu=1000000": "too large",
    "train:total_iter=1e30": "train.total_iter",
    "train:kernel=triton": "LMLT's attention",
    "scale": "section:key=value",
}


@pytest.mark.parametrize(("forced", "cause"), REFUSALS.items())
def test_a_mistake_is_refused_before_anything_is_touched(forced, cause, data, basicsr):
    Path("experiments/run").mkdir(parents=True)
    checkpoint(ESCANet(8, 1, 2), "experiments/run/net.pth")
    before = tree("experiments")
    text = basicsr.refuses("train", "-opt", train_file(data), "--force_yml", forced)
    assert cause in text and len(text.splitlines()) <= 4
    assert tree("experiments") == before


def test_check_reports_and_writes_nothing(data, basicsr, workspace):
    text = basicsr("check", "-opt", train_file(data, train__total_iter=4))
    assert "8 images" in text and "ends before" in text and "ready to train" in text
    assert [path.name for path in workspace.iterdir()] == ["train.yml"]


def test_the_dry_run_finds_what_only_a_step_shows_and_changes_no_result(data, basicsr, monkeypatch):
    grey = {"type": "EDSR", "num_in_ch": 3, "num_out_ch": 3, "num_feat": 4, "upscale": 2}
    file = train_file(data, network_g=grey | {"num_block": 1}, datasets__train__color="y")
    assert "training step failed" in basicsr.refuses("check", "-opt", file)
    file = scoring_file(data, checkpoint(ESCANet(8, 1, 2)), datasets__test_1__mean=[0, 0])
    assert "dry run's validation" in basicsr.refuses("test", "-opt", file)
    assert not Path("results").exists()

    basicsr("train", "-opt", train_file(data, train__total_iter=4))
    basicsr("train", "-opt", train_file(data), "--auto_resume")
    monkeypatch.setattr(dry_run, "dry_run", lambda plan: None)
    basicsr("train", "-opt", train_file(data, name="untried"))
    assert weight_gap(saved(), saved("untried")) == 0


def test_milestones_that_do_not_rise_get_a_warning(data, basicsr):
    file = train_file(data, train__scheduler={"type": "MultiStepLR", "milestones": [12, 500, 25]})
    assert "[12, 500, 25] does not rise" in basicsr("check", "-opt", file)


@pytest.mark.slow
def test_a_name_that_the_locale_cannot_spell_is_explained(data):
    command = [*BASICSR, "train", "-opt", train_file(data, name="café", steps=1)]
    refused, cured = (
        subprocess.run(
            command,
            env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": utf8},
            capture_output=True,
            text=True,
        )
        for utf8 in "01"
    )
    assert refused.returncode == 1 and "PYTHONUTF8=1" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert cured.returncode == 0 and Path("experiments/café/models/net_g_latest.pth").exists()


@pytest.mark.parametrize("lmdb", [False, True])
def test_inputs_of_another_scale_are_refused(lmdb, data, basicsr):
    file = train_file(data, datasets__val=pairs(data, scale=4, lmdb=lmdb))
    assert "scale is 2, but" in basicsr.refuses("check", "-opt", file)


def test_weights_that_would_score_nonsense_are_refused(data, basicsr):
    cases = [
        (None, {}, "needs weights"),
        (checkpoint(ESCANet(8, 1, 4), "x4.pth"), {}, "holds ESCANet x4"),
        (checkpoint(ESCANet(8, 2, 2), "deep.pth"), {}, "not in the network"),
        (checkpoint(LMLT(8, 1), "lmlt.pth"), {}, "Nothing in lmlt.pth fits"),
        (checkpoint(ESCANet(8, 1, 2, esab=False), "v.pth"), {}, "trained with esab: False"),
        (checkpoint(ESCANet(8, 1, 2)), {"path__param_key_g": "parms"}, "Did you mean params?"),
    ]
    for weights, changes, cause in cases:
        file = scoring_file(data, weights, path__strict_load_g=False, **changes)
        assert cause in basicsr.refuses("test", "-opt", file)


def test_x2_weights_can_start_an_x4_run(data, basicsr):
    start = ESCANet(8, 1, 2)
    x4 = {"scale": 4, "network_g__upscaling_factor": 4, "datasets__val": None}
    x4 |= {"datasets__train__dataroot_lq": str(data / "LR_bicubic_X4.lmdb")}
    file = train_file(data, steps=1, path__pretrain_network_g=checkpoint(start), **x4)
    assert "strict_load_g" in basicsr.refuses("train", "-opt", file)
    log = basicsr("train", "-opt", file, "--force_yml", "path:strict_load_g=false")
    assert "of another shape: tail.0.weight, tail.0.bias" in log
    trained = torch.load("experiments/run/models/net_g_latest.pth")["params_ema"]
    assert torch.allclose(trained["head.weight"], start.head.weight, atol=0.003)


@pytest.fixture
def own(data, workspace):
    return Path(shutil.copytree(data, workspace / "own"))


def held_out(root, **changes):
    with planned(Request(Path(train_file(root, **changes)))) as plan:
        return plan.datasets["val"], plan.notes


def test_stray_files_are_skipped_and_the_order_is_fixed(own):
    for name in ("HR/Thumbs.db", "HR/._0.png", "HR/notes.txt", "LR_bicubic/X2/.DS_Store"):
        (own / name).write_bytes(b"\0")
    dataset, _ = held_out(own)
    assert dataset.paths == [(f"{i}.png", f"{i}x2.png") for i in range(8)]
    assert dataset[1]["gt"].shape == (3, 48, 60)  # trimmed from 49 rows


@pytest.mark.parametrize("victim", ["HR/3.png", "HR.lmdb/data.mdb"])
def test_a_cut_off_file_is_named(victim, own, basicsr):
    content = (own / victim).read_bytes()
    (own / victim).write_bytes(content[: len(content) // 2])
    assert victim in basicsr.refuses("check", "-opt", train_file(own))


def test_16_bits_are_kept_and_transparency_is_reported(own):
    cv2.imwrite(str(own / "HR/0.png"), np.full((48, 60, 3), 1000, np.uint16))
    save_image(np.zeros((48, 60, 4), np.uint8), own / "HR/1.png")
    dataset, notes = held_out(
        own, datasets__val__white_level=65535, datasets__val__allow_mismatched_pairs=True
    )
    assert float(dataset[0]["gt"].mean()) == pytest.approx(1000 / 65535)
    assert dataset[1]["gt"].min() == 1 and "1.png" in notes[0]


def test_awkward_names_work_in_lmdb_and_meta_files(own):
    names = ["a.b", "é 写", "with space"]
    for folder, side in (("gt.lmdb", 32), ("lq.lmdb", 16)):
        png = save_image(cv2.resize(photo(32, 32), (side, side)), "one.png").read_bytes()
        store = writers.LmdbWriter(own / folder)
        store.index.reconfigure(encoding="utf-8-sig", newline="\r\n")
        store.add([writers.Entry(name, png, (side, side, 3)) for name in names])
        store.close()
    roots = {"dataroot_gt": f"{own}/gt.lmdb/", "dataroot_lq": f"{own}/lq.lmdb/"}
    dataset, _ = held_out(own, datasets__val=pairs(own, lmdb=True) | roots)
    assert [dataset[i]["lq"].shape for i in range(len(dataset))] == [(3, 16, 16)] * 3

    (own / "HR/0.png").rename(own / "HR/my photo.png")
    (own / "LR_bicubic/X2/0x2.png").rename(own / "LR_bicubic/X2/my photox2.png")
    Path("meta.txt").write_text("my photo.png (48,60,3)\n\n2.png\n")
    dataset, _ = held_out(own, datasets__val__meta_info_file="meta.txt")
    assert [gt for gt, _ in dataset.paths] == ["my photo.png", "2.png"]


def test_a_run_with_nowhere_to_write_is_not_ready(data, basicsr):
    Path("experiments").touch()
    assert "cannot write to" in basicsr.refuses("check", "-opt", train_file(data))
