"""`SRGANModel` on our step, and BasicSR's Real-ESRGAN models."""

from pathlib import Path

import pytest
import torch
from basicsr.models.srgan_model import SRGANModel
from forked import two_ranks
from helpers import gap, logged, on, saved, train_file, weight_gap

from lmlt_arch.models import build_model
from lmlt_arch.training import Request, pool
from lmlt_arch.training.plan import planned

LMLT = {"type": "LMLT", "dim": 8, "n_blocks": 1, "scale": 2}
GAN = {
    "model_type": "SRGANModel",
    "network_d": {"type": "UNetDiscriminatorSN", "num_in_ch": 3, "num_feat": 4},
    "train__optim_d": {"type": "Adam", "lr": 0.001},
    "train__gan_opt": {"type": "GANLoss", "gan_type": "vanilla", "loss_weight": 0.1},
}
SGD = {f"train__optim_{n}": {"type": "SGD", "lr": 0.05} for n in "gd"}
DISCRIMINATOR = """
@ARCH_REGISTRY.register()
class Discriminator(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 1, 3)
"""


def discriminator(name="run"):
    return torch.load(f"experiments/{name}/models/net_d_latest.pth", weights_only=True)


def go_back_to(step):
    for state in Path("experiments/run/training_states").iterdir():
        if int(state.stem) > step:
            state.unlink()


@pytest.mark.parametrize("turns", [{}, {"train__net_d_iters": 2, "train__net_d_init_iters": 2}])
def test_the_step_is_upstreams(turns, data):
    file = train_file(data, train__fft_opt=None, train__ema_decay=0, **GAN | turns)
    with planned(Request(Path(file))) as plan:
        ours = build_model(plan)
        theirs = SRGANModel(plan.for_basicsr())
    for name in ("net_g", "net_d"):
        getattr(theirs, name).load_state_dict(getattr(ours, name).state_dict())
    for step in range(1, 6):
        batch = {"lq": torch.rand(2, 3, 16, 16), "gt": torch.rand(2, 3, 32, 32)}
        for model in (ours, theirs):
            model.feed_data(batch)
            model.optimize_parameters(step)
        assert dict(ours.log_dict) == pytest.approx(dict(theirs.log_dict), abs=1e-5)
    assert gap(ours.net_g(batch["lq"]).detach(), theirs.net_g(batch["lq"]).detach()) < 1e-4


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_gan_has_our_keys_and_resumes(precision, data, basicsr, device):
    keys = {"train__precision": precision, "train__micro_batch_size": 1, "train__grad_clip": 1}
    file = train_file(data, **GAN, **keys, **on(device))
    log = basicsr("train", "-opt", file)
    assert len(logged(log, "l_g_freq")) == len(logged(log, "l_d_fake")) == 8
    assert saved(step="best")["best"]["metric"] == "psnr"
    unbroken = saved(), discriminator()
    assert weight_gap(saved(step=4), unbroken[0]) > 1e-3
    go_back_to(4)
    again = basicsr("train", "-opt", file, "--auto_resume")
    assert logged(again, "l_g_pix") == pytest.approx(logged(log, "l_g_pix")[4:], rel=0.01)
    if device.type == "cpu":  # a GPU sums some gradients in no fixed order
        assert weight_gap(saved(), unbroken[0]) == weight_gap(discriminator(), unbroken[1]) == 0


@pytest.mark.slow
def test_parts_and_ranks_add_up_to_the_whole_batch(data, basicsr, custom):
    custom(DISCRIMINATOR)
    gan = GAN | SGD | {"network_d": {"type": "Discriminator"}, "steps": 3}
    whole = {"datasets__train__batch_size_per_gpu": 4, **gan}
    basicsr("train", "-opt", train_file(data, **whole))
    basicsr("train", "-opt", train_file(data, name="parts", train__micro_batch_size=3, **whole))
    file = train_file(data, name="ranks", train__micro_batch_size=1, **gan)
    first, second = two_ranks("train", "-opt", file)
    with first, second:
        assert first.finish() and first.returncode == 0, first.text
    for name in ("parts", "ranks"):
        assert weight_gap(saved(), saved(name)) < 1e-5
        assert weight_gap(discriminator(), discriminator(name)) < 1e-5


def test_what_a_gan_lacks_is_named(data, basicsr):
    check = ("check", "-opt", train_file(data, **GAN), "--force_yml")
    assert "cannot be compiled" in basicsr.refuses(*check, "train:compile=true")
    assert "train.gan_opt: this key is required" in basicsr.refuses(*check, "train:gan_opt=~")
    assert "would ignore" in basicsr.refuses(*check, "model_type=ESRGANModel")


def real_esrnet(data, steps, **changes):
    Path("list.txt").write_text("".join(f"{index}.png\n" for index in range(8)))
    kernels = {"blur_kernel_size": 21, "kernel_list": ["iso"], "kernel_prob": [1], "sinc_prob": 0.1}
    kernels |= {"blur_sigma": [0.2, 1], "betag_range": [0.5, 4], "betap_range": [1, 2]}
    degradations = {"resize_prob": [0, 1, 0], "resize_range": [0.2, 0.3], "jpeg_range": [30, 95]}
    degradations |= {"gaussian_noise_prob": 0.5, "noise_range": [1, 9], "gray_noise_prob": 0.4}
    degradations |= {"poisson_scale_range": [0.05, 1]}
    kernels, degradations = (
        each | {f"{k}2": v for k, v in each.items()} for each in (kernels, degradations)
    )
    photos = {"name": "Photos", "type": "RealESRGANDataset", "dataroot_gt": str(data / "HR")}
    photos |= {"meta_info": "list.txt", "final_sinc_prob": 0.8, "batch_size_per_gpu": 1}
    model = {"model_type": "RealESRNetModel", "gt_usm": False, "gt_size": 32, "queue_size": 2}
    model |= {"second_blur_prob": 0.8, "network_g": LMLT}
    model |= {"datasets__train": photos | kernels | {"num_worker_per_gpu": 0}}
    return train_file(data, steps=steps, **model | degradations | changes)


REAL_ESRGAN = GAN | {"model_type": "RealESRGANModel", "train__fft_opt": None}
REAL_ESRGAN |= {f"{loss}_gt_usm": loss != "gan" for loss in ("l1", "percep", "gan")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "steps", "stop"), [({}, 10, 8), (REAL_ESRGAN, 3, 1)], ids=["Net", "GAN"]
)
def test_real_esrgans_models_keep_the_best_and_resume(
    model, steps, stop, data, basicsr, device, monkeypatch
):
    monkeypatch.setattr(pool, "SPARE_TURNOVERS", 0)  # so that a first try is too short
    settings = model | on(device) | {"logger__save_checkpoint_freq": stop}
    file = real_esrnet(data, steps, **settings)
    log = basicsr("train", "-opt", file)
    assert "Scoring [params_ema] on Held" in log and saved(step="best")["best"]["val"] > 0
    unbroken = saved()
    name = "l_g_pix" if model else "l_freq"
    go_back_to(stop)
    again = basicsr("train", "-opt", file, "--auto_resume")
    assert model or again.count("Rebuilding the pool") > 1
    assert logged(again, name) == pytest.approx(logged(log, name)[stop:], rel=1e-3)
    assert device.type == "cuda" or weight_gap(saved(), unbroken) == 0


def test_real_esrnet_names_the_keys_that_it_lacks(data, basicsr):
    file = real_esrnet(data, 1)
    text = basicsr.refuses("check", "-opt", file, "--force_yml", "datasets:train:meta_info=~")
    assert "datasets.train: it needs the key meta_info" in text
    Path(file).write_text(Path(file).read_text().replace("gt_usm", "usm"))
    assert "needs the key gt_usm" in basicsr.refuses("check", "-opt", file)
