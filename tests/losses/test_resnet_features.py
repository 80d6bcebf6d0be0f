from pathlib import Path

import pytest
import torch
from helpers import gap, logged, on, random_resnet, resumed_gap, train_file
from torch.nn import functional as F

from lmlt_arch.losses.resnet_features import ResNetFeatureLoss
from lmlt_arch.metrics import resnet_distance
from lmlt_arch.metrics.resnet_distance import ResNetFeatures, calculate_resnet_distance

ON_FEATURES = {"type": "ResNetFeatureLoss", "name": "features", "backbone": "resnet.pth"}
GAN = {
    "model_type": "SRGANModel",
    "network_d": {"type": "ResNetFeatureDiscriminator", "backbone": "resnet.pth"},
    "train__optim_d": {"type": "Adam", "lr": 0.001},
    "train__gan_opt": {"type": "GANLoss", "gan_type": "vanilla", "loss_weight": 0.1},
    "train__losses": [ON_FEATURES],
}


@pytest.fixture
def resnet(monkeypatch):
    """It also turns the random shift off, so that results can be compared."""
    monkeypatch.setattr(resnet_distance, "_SHIFTS", 1)
    return random_resnet("resnet.pth")


def test_the_loss_and_its_gradient_are_those_of_torchvisions_network(resnet):
    normalize = ResNetFeatures("resnet.pth").normalize
    loss = ResNetFeatureLoss(2.0, "resnet.pth")

    def features(images):
        stem = resnet.relu(resnet.bn1(resnet.conv1(normalize(torch.cat(list(images), 2)[None]))))
        first = resnet.layer1(resnet.maxpool(stem))
        second = resnet.layer2(first)
        return stem, first, second, resnet.layer3(second)

    for shape in ((2, 3, 40, 36), (3, 1, 17, 100)):
        result = torch.rand(shape).requires_grad_()
        gt = torch.rand(shape)
        cosines = map(F.cosine_similarity, features(result), features(gt))
        expected = 2 * (1 - torch.stack([each.mean() for each in cosines]).mean())
        found = loss(result, gt)
        assert found.item() == pytest.approx(expected.item(), abs=1e-5)
        ours, theirs = (torch.autograd.grad(each, result)[0] for each in (found, expected))
        assert gap(ours, theirs) < 0.02 * theirs.abs().max()  # rounding flips a few ReLUs
    assert not loss.state_dict() and not list(loss.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("scaling", [{}, {"datasets__train__std": [0.25]}], ids=["plain", "std"])
def test_sharing_the_discriminators_features_changes_no_loss(scaling, resnet, data, basicsr):
    keys = {"steps": 1, "datasets__val": None, **scaling}
    alone = basicsr("train", "-opt", train_file(data, train__losses=[ON_FEATURES], **keys))
    shared = basicsr("train", "-opt", train_file(data, **GAN, **keys))
    assert logged(shared, "l_features") == pytest.approx(logged(alone, "l_features"), rel=1e-4)
    assert logged(shared, "l_features")[0] > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_gan_on_features_resumes(precision, data, basicsr, device):
    random_resnet("resnet.pth")
    keys = {"train__precision": precision, "train__micro_batch_size": 1, **on(device)}
    difference, log = resumed_gap(basicsr, train_file(data, **GAN, **keys))
    assert len(logged(log, "l_d_fake")) == 8 and (device.type == "cuda" or difference == 0)


def test_the_metric_is_the_loss_without_its_shift(resnet, monkeypatch):
    images = torch.randint(256, (2, 1, 3, 40, 36))
    expected = ResNetFeatureLoss(1.0, "resnet.pth")(*images / 255).item()
    monkeypatch.setattr(resnet_distance, "_SHIFTS", 8)
    bgr = [image[0].flip(0).permute(1, 2, 0).numpy() for image in images]
    found = calculate_resnet_distance(*bgr, backbone=str(Path("resnet.pth").resolve()))
    assert found == pytest.approx(expected, abs=1e-5)
