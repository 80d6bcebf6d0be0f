import numpy as np
import pytest
import torch
from basicsr.metrics import calculate_psnr, calculate_ssim
from helpers import checkpoint, logged, photo, random_backbone, train_file, upscaler

from lmlt_arch.losses.perceptual_losses import DISTSLoss, LPIPSLoss
from lmlt_arch.losses.psnr_loss import PSNRLoss
from lmlt_arch.losses.ssim_losses import MSSSIMLoss, SSIMLoss
from lmlt_arch.metrics.dists import calculate_dists
from lmlt_arch.metrics.lpips import calculate_lpips

SIDE = 36
LOSSES = {
    "psnr": lambda: PSNRLoss(2.0),
    "luma": lambda: PSNRLoss(2.0, toY=True),
    "ssim": lambda: SSIMLoss(2.0),
    "msssim": lambda: MSSSIMLoss(2.0, window_size=3),
    "lpips": lambda: LPIPSLoss(2.0, backbone="vgg16.pth"),
    "dists": lambda: DISTSLoss(2.0, backbone="vgg16.pth"),
}


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    file = tmp_path_factory.mktemp("vgg") / "vgg16.pth"
    random_backbone("vgg16", file)
    return file


@pytest.fixture(autouse=True)
def linked_vgg(vgg, workspace):
    (workspace / "vgg16.pth").hardlink_to(vgg)


def batch(*images):
    return torch.tensor(np.stack(images)[..., ::-1] / 255).float().permute(0, 3, 1, 2)


def test_each_loss_is_its_metric(vgg):
    gts = [photo(SIDE, SIDE, seed=seed) for seed in (0, 1)]
    results = [(0.8 * gt + 0.2 * photo(SIDE, SIDE, seed=5)).astype(np.uint8) for gt in gts]
    metrics = {
        "psnr": lambda a, b: -calculate_psnr(a, b, 0),
        "luma": lambda a, b: -calculate_psnr(a, b, 0, test_y_channel=True),
        "ssim": lambda a, b: 1 - calculate_ssim(a, b, 0),
        "lpips": lambda a, b: calculate_lpips(a, b, net="vgg", backbone=str(vgg)),
        "dists": lambda a, b: calculate_dists(a, b, backbone=str(vgg)),
    }
    for name, metric in metrics.items():
        expected = 2 * np.mean(list(map(metric, results, gts)))
        loss = LOSSES[name]()(batch(*results), batch(*gts))
        assert float(loss) == pytest.approx(expected, rel=1e-4), name


@pytest.mark.parametrize("name", LOSSES)
def test_each_has_a_finite_gradient_that_leads_to_the_target(name):
    loss = LOSSES[name]()
    gt = batch(photo(SIDE, SIDE))
    for result, target in ((gt, gt), (gt * 0, gt * 0), (1 - gt, gt), (gt[:, :1], gt[:, 1:2])):
        result = result.clone().requires_grad_()
        assert torch.autograd.grad(loss(result, target), result)[0].isfinite().all()
    result = (gt + 0.05 * torch.randn_like(gt)).requires_grad_()
    (gradient,) = torch.autograd.grad(loss(result, gt), result)
    assert float((gradient * (result.detach() - gt)).sum()) > 0


def test_mean_and_std_do_not_change_what_they_measure(data, basicsr):
    """The network commutes with the normalization, so both runs see the same result."""
    network = {"type": "LMLT", "dim": 8, "n_blocks": 1, "upscaling_factor": 2}
    losses = [{"type": "PSNRLoss"}, {"type": "LPIPSLoss", "backbone": "vgg16.pth"}]
    changes = {"network_g": network, "train__losses": losses, "datasets__val": None}
    changes |= {"train__pixel_opt": {"type": "SSIMLoss"}}
    file = train_file(data, steps=1, path__pretrain_network_g=checkpoint(upscaler()), **changes)
    plain = basicsr("train", "-opt", file)
    scaled = basicsr("train", "-opt", file, "--force_yml", "datasets:train:std=[0.25]")
    for name in ("l_psnr", "l_lpips", "l_pix"):
        assert logged(scaled, name) == pytest.approx(logged(plain, name), rel=0.02)


def test_patches_that_are_too_small_for_ms_ssim_are_refused(data, basicsr):
    file = train_file(data, train__losses=[{"type": "MSSSIMLoss"}])
    assert "more than 160 pixels a side. Raise gt_size" in basicsr.refuses("train", "-opt", file)
