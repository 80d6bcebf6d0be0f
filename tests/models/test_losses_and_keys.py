"""Lists of losses, clipping, teachers, the self-ensemble, and keys that a model would ignore."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    checkpoint,
    logged,
    pairs,
    pixels_of,
    saved,
    scores_of,
    scoring_file,
    scrambled,
    train_file,
    upscaler,
    weight_gap,
)
from training.test_training import EDSR, SWINIR

import lmlt_arch
from lmlt_arch import LMLT, ESCANet
from lmlt_arch.models.sr_model import SRModel
from lmlt_arch.weights.building import build_network

NO_SINGLE = {"train__pixel_opt": None, "train__fft_opt": None}


@pytest.fixture
def last_step(monkeypatch):
    """The batch of the last step, and the output that it started from."""
    seen = {}
    step = SRModel.optimize_parameters

    def watched(model, current_iter):
        seen.update(lq=model.lq, gt=model.gt, output=model.net_g(model.lq).detach())
        step(model, current_iter)

    monkeypatch.setattr(SRModel, "optimize_parameters", watched)
    return seen


def test_a_list_of_losses_trains_as_the_single_keys_do(data, basicsr):
    basicsr("train", "-opt", train_file(data, name="single"))
    listed = [{"type": "L1Loss"}, {"type": "FFTLoss", "loss_weight": 1}]
    file = train_file(data, train__losses=listed, **NO_SINGLE)
    basicsr("train", "-opt", file, "--force_yml", "train:losses:1:loss_weight=0.05")
    assert weight_gap(saved(), saved("single")) == 0


def test_each_is_logged_under_its_own_name_in_parts_too(data, basicsr, last_step):
    listed = [{"type": "MSELoss"}, {"type": "MSELoss", "reduction": "sum"}]
    listed += [{"type": "WeightedTVLoss"}, {"type": "L1Loss", "name": "twice", "loss_weight": 2}]
    file = train_file(data, steps=1, train__losses=listed, train__micro_batch_size=1)
    log = basicsr("train", "-opt", file)
    output = last_step["output"]
    error = last_step["output"] - last_step["gt"]
    expected = {
        "l_pix": error.abs().mean(),
        "l_twice": 2 * error.abs().mean(),
        "l_mse": error.square().mean(),
        "l_mse_2": error.square().sum(),
        "l_weightedtv": sum(output.diff(dim=axis).abs().mean() for axis in (2, 3)),
    }
    for name, value in expected.items():
        assert logged(log, name) == [pytest.approx(float(value), rel=1e-3)]


LOSSES = """
    @LOSS_REGISTRY.register()
    class Odd(nn.Module):
        def __init__(self, kind):
            super().__init__()
            self.kind = kind

        def forward(self, a, b):
            e = (a - b).abs()
            kinds = {"map": e, "cut": e.mean().detach(), "pair": (None, e.mean())}
            return kinds.get(self.kind, {"mean": e.mean(), "max": e.max()})
"""


@pytest.mark.slow
def test_losses_of_several_terms_and_those_that_cannot_train(custom, data, basicsr):
    custom(LOSSES)
    listed = [{"type": "Odd", "kind": "dict"}, {"type": "Odd", "kind": "pair", "name": "p"}]
    log = basicsr("train", "-opt", train_file(data, steps=1, train__losses=listed))
    assert logged(log, "l_odd_mean") == logged(log, "l_p_2") < logged(log, "l_odd_max")
    checkpoint(LMLT(8, 1, scale=3), "x3.pth")
    causes = {
        "[{type: Odd, kind: map}]": "one number",
        "[{type: Odd, kind: cut}]": "no gradient",
        "[{type: L1Loss, name: pix}]": "another loss is logged as l_pix",
        "[{type: L1Loss, loss_wieght: 1}]": "train.losses.0: unknown key loss_wieght",
        "{type: L1Loss}": "valid list",
        "[{type: L1Loss, teacher: gone.pth}]": "no file gone.pth",
        "[{type: L1Loss, teacher: x3.pth}]": "by 3",
        "[{type: L1Loss, teacher: experiments/run/models/net_g_latest.pth}]": "moves",
    }
    for value, cause in causes.items():
        forced = ("--force_yml", f"train:losses={value}")
        assert cause in basicsr.refuses("train", "-opt", train_file(data), *forced)


@pytest.mark.parametrize("by_options", [False, True])
def test_a_teachers_output_takes_the_place_of_the_ground_truth(
    by_options, data, basicsr, last_step
):
    teacher = scrambled(build_network(dict(EDSR)) if by_options else LMLT(8, 1, scale=2))
    source = checkpoint(teacher)
    source = scoring_file(data, source, network_g=EDSR) if by_options else source
    file = train_file(data, train__losses=[{"type": "L1Loss", "name": "taught", "teacher": source}])
    log = basicsr("train", "-opt", file)
    unbroken = saved()
    expected = (last_step["output"] - teacher(last_step["lq"])).abs().mean()
    assert logged(log, "l_taught")[-1] == pytest.approx(float(expected), rel=1e-3)
    Path("experiments/run/training_states/8.state").unlink()
    basicsr("train", "-opt", file, "--auto_resume")
    assert weight_gap(saved(), unbroken) == 0


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_clipping_bounds_the_whole_batchs_gradient(precision, data, basicsr):
    start = {"path__pretrain_network_g": checkpoint(network := ESCANet(8, 1, 2))}
    sgd = {"train__optim_g": {"type": "SGD", "lr": 1.0}, "train__micro_batch_size": 1}
    sgd |= {
        "train__pixel_opt__loss_weight": 0.1,
        "train__fft_opt": None,
        "train__precision": precision,
    }
    lengths = []
    for largest in (None, 1e6, 0.001):
        basicsr(
            "train", "-opt", train_file(data, steps=1, train__grad_clip=largest, **start, **sgd)
        )
        moves = [saved()["params"][k] - weight for k, weight in network.state_dict().items()]
        lengths.append(float(torch.cat([move.flatten() for move in moves]).norm()))
    assert lengths[0] == lengths[1] > 0.01 and lengths[2] == pytest.approx(0.001, rel=1e-3)


@pytest.mark.parametrize(("model", "section"), [("SRModel", None), ("SwinIRModel", SWINIR)])
def test_the_self_ensemble_is_the_mean_of_eight_turns(model, section, data, basicsr):
    section = section or {"type": "LMLT", "dim": 8, "n_blocks": 1, "scale": 2}
    file = scoring_file(
        data, checkpoint(build_network(dict(section))), network_g=section, model_type=model
    )
    log = basicsr(
        "test", "-opt", file, "--force_yml", "val:self_ensemble=true", "val:save_img=true"
    )
    assert "as a self-ensemble" in log and "| run+ " in basicsr("report")
    network = lmlt_arch.load("net.pth", opt=file)
    x = torch.from_numpy(pixels_of(data / "LR_bicubic/X2/3x2.png") / np.float32(255)).permute(
        2, 0, 1
    )[None]
    turns = [(k, flips) for k in range(4) for flips in ([], [3])]
    mean = sum(network(x.flip(f).rot90(k, (2, 3))).rot90(-k, (2, 3)).flip(f) for k, f in turns) / 8
    written = pixels_of("results/run/visualization/Held/3x2_run.png")
    assert abs(mean[0].permute(1, 2, 0).clamp(0, 1).numpy() * 255 - written).max() < 0.51


MODELS = """
    @MODEL_REGISTRY.register()
    class Drops(SRModel):
        def optimize_parameters(self, current_iter):
            self.optimizer_g.zero_grad()
            loss = self.cri_pix(self.net_g(self.lq), self.gt) * self.opt["train"].get("boost", 1)
            self.finish(loss)

        def finish(self, loss):
            loss.backward()
            self.optimizer_g.step()
            self.log_dict = self.reduce_loss_dict({"l_pix": loss})

    @MODEL_REGISTRY.register()
    class Inherits(Drops):
        pass

    @MODEL_REGISTRY.register()
    class Upstreams(SRModel):
        def optimize_parameters(self, current_iter):
            SRModel.optimize_parameters(self, current_iter)

    @MODEL_REGISTRY.register()
    class Reads(Drops):
        def optimize_parameters(self, current_iter):
            self.finish(self.cri_fft(self.net_g(self.lq), self.gt))

    @MODEL_REGISTRY.register()
    class Clips(Drops):
        def finish(self, loss):
            super().finish(loss.clamp(max=self.opt["train"]["grad_clip"]))

    @MODEL_REGISTRY.register()
    class Declares(Drops):
        supported_keys = {"grad_clip"}

    @MODEL_REGISTRY.register()
    class SetsUp(SRModel):
        def init_training_settings(self):
            self.ema_decay, self.cri_pix = 0, nn.L1Loss()
            self.setup_optimizers()
            self.setup_schedulers()
"""


@pytest.mark.slow
def test_the_owner_of_the_step_decides_what_would_be_ignored(custom, data, basicsr):
    custom(MODELS)
    check = ("check", "-opt", train_file(data, train__ema_decay=0), "--force_yml")
    for model in ("Drops", "Inherits", "Upstreams"):
        text = basicsr.refuses(*check, f"model_type={model}")
        assert f"train.fft_opt: {model} would ignore" in text
    for model in ("Reads", "SetsUp", "SwinIRModel"):
        assert "ready" in basicsr(*check, f"model_type={model}", "datasets:val=~")
    drops = (*check, "model_type=Drops", "train:fft_opt=~")
    for forced in ("grad_clip=1", "ema_decay=0.9", "losses=[{type: L1Loss}]", "precision=bfloat16"):
        assert f"train.{forced.split('=')[0]}: " in basicsr.refuses(*drops, f"train:{forced}")
    text = basicsr(*drops, "train:boost=2", "train:grad_clp=1")
    assert "Did you mean grad_clip?" in text and "boost" not in text


@pytest.mark.parametrize("model", ["Clips", "Declares"])
def test_a_step_of_ones_own_has_just_the_keys_that_it_reads_or_declares(
    model, custom, data, basicsr
):
    custom(MODELS)
    keys = {"train__ema_decay": 0, "train__fft_opt": None, "train__grad_clip": 1}
    check = ("check", "-opt", train_file(data, model_type=model, **keys))
    assert "ready" in basicsr(*check)
    assert "train.ema_decay: " in basicsr.refuses(*check, "--force_yml", "train:ema_decay=0.9")


def test_the_top_level_keys_of_basicsrs_rcan_file(data, basicsr):
    rcan = EDSR | {"type": "RCAN", "num_group": 1, "squeeze_factor": 2}
    older = {"suffix": None, "crop_border": None, "save_img": True, "val": None}
    file = scoring_file(data, checkpoint(build_network(dict(rcan))), network_g=rcan, **older)
    basicsr("test", "-opt", file, "--force_yml", "suffix=end")
    assert Path("results/run/visualization/Held/0x2_end.png").exists()
    assert "val.metrics" in basicsr.refuses("test", "-opt", file, "--force_yml", "crop_border=2")


def test_a_training_file_tests_its_own_run(data, basicsr):
    start = {"path__pretrain_network_g": checkpoint(upscaler()), "path__param_key_g": "params"}
    file = train_file(
        data, network_g={"type": "LMLT", "dim": 8, "n_blocks": 1, "scale": 2}, **start
    )
    assert "no weights in experiments/run/models" in basicsr.refuses("test", "-opt", file)
    log = basicsr("train", "-opt", file)
    assert logged(basicsr("test", "-opt", file), "# psnr") == logged(log, "# psnr")[-1:]
    assert "takes experiments/run/models/net_g_" in basicsr(
        "export", "-opt", file, "-o", "m.safetensors"
    )

    for name in ("Own", "Set14", "Set5"):
        shutil.copytree(data, f"datasets/benchmark/{name}", ignore=shutil.ignore_patterns("*.lmdb"))
    shutil.rmtree("datasets/benchmark/Set14/LR_bicubic/X2")
    for name in ("latest", "8"):
        Path(f"experiments/run/models/net_g_{name}.pth").unlink()
    assert "of iteration 4 of 8" in basicsr("test", "-opt", "experiments/run/train.yml")
    scores = scores_of()["scores"]
    assert list(scores) == ["Set5", "Own", "Held"] and scores["Own"].keys() == {"psnr", "ssim"}
    assert scores["Own"]["psnr"] == pytest.approx(logged(log, "# psnr")[1], abs=1e-4)

    best = "path:pretrain_network_g=experiments/run/models/net_g_best.pth"
    basicsr(
        "test",
        "-opt",
        file,
        "--force_yml",
        best,
        f"datasets:test_1={pairs(data)}",
        "val:self_ensemble=true",
    )
    assert scores_of("run+")["weights"].endswith("best.pth") and scores_of()["scores"] == scores
    assert list(scores_of("run+")["scores"]) == ["Photos", "Held"]
