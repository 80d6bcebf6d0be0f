import hashlib
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import logged, on, photo, random_backbone, scores_of, scoring_file, train_file
from safetensors.torch import load_file, save_file
from torchvision import models

from lmlt_arch.common.download import Source
from lmlt_arch.common.errors import UserError
from lmlt_arch.data.bicubic import bicubic_upscale, downscale
from lmlt_arch.metrics import arrays, backbones
from lmlt_arch.metrics.dists import calculate_dists
from lmlt_arch.metrics.lpips import calculate_lpips

LPIPS = {"type": "calculate_lpips", "backbone": "alexnet.pth"}


@pytest.fixture(autouse=True)
def no_earlier_networks(monkeypatch, workspace):
    monkeypatch.setenv("TORCH_HOME", str(workspace / "torch"))
    arrays._network.cache_clear()


def authors(metric, layers, monkeypatch):
    """Their own class, on these layers in place of a download. It takes BGR arrays."""
    import DISTS_pytorch
    import lpips

    for name in ("alexnet", "vgg16"):
        monkeypatch.setattr(models, name, lambda **_: SimpleNamespace(features=layers))
    network = DISTS_pytorch.DISTS() if metric == "dists" else lpips.LPIPS(net=metric)

    def score(*images):
        x, y = (torch.tensor(i[..., ::-1] / 255).float().permute(2, 0, 1)[None] for i in images)
        with torch.no_grad():
            return float(network(x, y) if metric == "dists" else network(x, y, normalize=True))

    return score


def ours(metric, *images, **settings):
    if metric == "dists":
        return calculate_dists(*images, **settings)
    return calculate_lpips(*images, net=metric, **settings)


@pytest.mark.parametrize("metric", ["alex", "vgg", "dists"])
def test_they_agree_with_their_authors_packages(metric, monkeypatch):
    name = "alexnet" if metric == "alex" else "vgg16"
    theirs = authors(metric, random_backbone(name, f"nets/{name}-1234.pth"), monkeypatch)
    for seed, size in enumerate(np.random.default_rng(0).integers(37, 70, (3, 2))):
        a = photo(*size, seed=seed)
        b = photo(*size, seed=9)
        assert ours(metric, a, b, backbone="nets") == pytest.approx(theirs(a, b), abs=1e-5)
    cropped = theirs(a[3:-3, 3:-3], b[3:-3, 3:-3])
    assert ours(metric, a, b, backbone="nets", crop_border=3) == pytest.approx(cropped, abs=1e-5)
    grey = theirs(a[..., [0] * 3], b[..., [0] * 3])
    assert ours(metric, a[..., 0], b[..., 0], backbone="nets") == pytest.approx(grey, abs=1e-5)
    assert ours(metric, a, a, backbone="nets") == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_they_agree_on_the_real_vgg16_which_is_fetched_once(benchmarks, monkeypatch):
    import cv2
    import huggingface_hub

    try:
        file = backbones._downloaded("vgg16")
    except UserError as error:
        pytest.skip(str(error))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    layers = random_backbone("vgg16", "unused.pth")
    state = load_file(file)
    layers.load_state_dict({key: state[f"features.{key}"] for key in layers.state_dict()})
    gt = cv2.imread(str(benchmarks / "Set5/HR/butterfly.png"))
    blurred = bicubic_upscale(downscale(gt, 4), 4)
    scores = {metric: ours(metric, blurred, gt) for metric in ("vgg", "dists")}
    for metric, score in scores.items():
        assert score == pytest.approx(authors(metric, layers, monkeypatch)(blurred, gt), abs=1e-4)
        assert 0.1 < score < 0.4


def test_alexnet_is_fetched_once_and_a_failed_fetch_says_what_to_do(monkeypatch):
    a = photo(40, 40)
    b = photo(40, 40, seed=1)
    with pytest.raises(UserError, match=r"(?s)download.pytorch.org.*name the file.*`backbone`"):
        calculate_lpips(a, b)
    random_backbone("alexnet", "mine.pth")
    content = Path("mine.pth").read_bytes()
    fetched = []
    source = Source(backbones.ALEXNET.url, f"sha256:{hashlib.sha256(content).hexdigest()}")
    monkeypatch.setattr(backbones, "ALEXNET", source)

    def transfer(url, part, copies, is_intact):
        fetched.append(part.write_bytes(content))
        return is_intact(part)

    monkeypatch.setattr("lmlt_arch.common.transfer.transfer", transfer)
    for _ in range(2):
        arrays._network.cache_clear()
        assert calculate_lpips(a, b) == calculate_lpips(a, b, backbone="mine.pth")
    assert len(fetched) == 1 and Path("torch/hub/checkpoints/alexnet-owt-7be5be79.pth").exists()


def test_a_backbone_is_a_file_or_a_hubs_folder_and_a_wrong_one_is_named():
    a = photo(40, 40)
    b = photo(40, 40, seed=1)
    layers = random_backbone("alexnet", "a.pth")
    Path("hub").mkdir()
    with pytest.raises(UserError, match="hub is neither a file nor a folder with alexnet's"):
        calculate_lpips(a, b, backbone="hub")
    save_file(layers.state_dict(prefix="features."), "hub/model.safetensors")
    assert calculate_lpips(a, b, backbone="hub") == calculate_lpips(a, b, backbone="a.pth")
    with pytest.raises(UserError, match="a.pth does not hold torchvision's vgg16"):
        calculate_dists(a, b, backbone="a.pth")


def test_a_run_keeps_its_lowest_lpips_and_a_test_records_it(data, basicsr, device):
    random_backbone("alexnet", "alexnet.pth")
    file = train_file(data, val__metrics={"lpips": LPIPS | {"test_y_channel": False}}, **on(device))
    scores = logged(basicsr("train", "-opt", file), "# lpips")
    best = torch.load("experiments/run/models/net_g_best.pth")["best"]
    assert best["better"] == "lower" and best["val"] == pytest.approx(min(scores), abs=1e-4)
    basicsr("test", "-opt", file)
    assert scores_of()["lower_is_better"] == ["lpips"]
    forced = "val:metrics:lpips:test_y_channel=true"
    assert "test_y_channel: should be False" in basicsr.refuses(
        "check", "-opt", file, "--force_yml", forced
    )


@pytest.mark.parametrize(
    ("metric", "needed"),
    [
        ({"type": "calculate_niqe", "crop_border": 2}, "at least 196x100 pixels"),
        (LPIPS | {"crop_border": 9}, "sides of 49 pixels"),
    ],
)
def test_an_image_that_is_too_small_is_named(metric, needed, data, weights, basicsr):
    file = scoring_file(data, weights, network_g=None, val__metrics={"m": metric})
    text = basicsr.refuses("test", "-opt", file)
    assert f"val.metrics.m needs {needed}" in text and "0.png is 60x48" in text


def test_niqe_takes_the_smallest_image_that_is_let_through():
    from basicsr.metrics import calculate_niqe

    noise = np.random.default_rng(0).integers(0, 256, (100, 196, 3))
    assert math.isfinite(calculate_niqe(noise, 2))


def test_a_users_own_metric_or_loss_of_the_same_name_is_the_one_used(custom, data, basicsr):
    custom("""
    @METRIC_REGISTRY.register()
    def calculate_lpips(img, img2):
        return 0.125

    @LOSS_REGISTRY.register()
    class SSIMLoss(nn.Module):
        def forward(self, result, gt):
            return result.mean() * 0 + 7
    """)
    metrics = {"lpips": {"type": "calculate_lpips"}}
    losses = [{"type": "SSIMLoss"}]
    log = basicsr("train", "-opt", train_file(data, val__metrics=metrics, train__losses=losses))
    assert set(logged(log, "# lpips")) == {0.125} and set(logged(log, "l_ssim")) == {7}
