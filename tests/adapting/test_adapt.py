"""Another scale, or more blocks, from trained weights."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    checkpoint,
    gap,
    logged,
    photo,
    pixels_of,
    save_image,
    scores_of,
    scoring_file,
    scrambled,
    train_file,
    upscaler,
)
from torch.nn import functional as F

from lmlt_arch import LMLT, ESCANet, load, upscale
from lmlt_arch.adapting import last_layer
from lmlt_arch.data.bicubic import downscale
from lmlt_arch.families import family_of
from lmlt_arch.upscaling.pixels import as_batch

SMALL = {"type": "LMLT", "dim": 8, "n_blocks": 1}


@pytest.mark.parametrize(
    ("network", "scale"),
    [(LMLT(8, 1), 2), (ESCANet(8, 1), 3), (ESCANet(8, 1, in_chans=1, sem=False), 8)],
    ids=["LMLT", "ESCANet", "grey"],
)
def test_one_pass_is_least_squares_and_more_lower_the_error(network, scale, device, monkeypatch):
    monkeypatch.setattr(last_layer, "ROWS", 500)
    family = family_of(scrambled(network))
    gt = photo(45 * scale, 70 * scale)
    solver = last_layer.LastLayer(family, network.to(device), scale)
    pair = (gt, downscale(gt, scale))
    wanted, small = (as_batch(each, solver.channels).to(device) for each in pair)
    seen = []
    with family.last_layer_of(network).register_forward_pre_hook(lambda _, x: seen.extend(x)):
        network.cpu()(small.cpu())
    framed = F.pad(seen[0], (1, 1, 1, 1))[:, :, : 45 + 2, : 70 + 2]  # LMLT's go on past the image
    terms = F.unfold(framed, 3).transpose(1, 2).flatten(0, 1).double()
    terms = F.pad(terms, (0, 1), value=1)
    targets = F.pixel_unshuffle(wanted.cpu(), scale).permute(0, 2, 3, 1).flatten(0, 2).double()
    least = (terms @ torch.linalg.lstsq(terms, targets, driver="gelsd").solution - targets).square()

    def errors():
        solver.fit([gt])
        return (solver.network(small) - wanted).cpu()

    monkeypatch.setattr(last_layer, "_varied", lambda photo, *_: photo)
    first = errors()
    second = errors()
    assert first.square().mean().item() == pytest.approx(least.mean().item(), rel=0.02)
    assert second.abs().mean() < first.abs().mean()


@pytest.mark.parametrize(
    "network",
    [
        *(LMLT(8, 2, **keys) for keys in ({}, {"aggregation": False, "modulation": False})),
        *(ESCANet(8, 2, **keys) for keys in ({}, {"layout": "wide"}, {"share_projection": True})),
    ],
)
def test_new_blocks_change_nothing_and_can_learn(network, basicsr):
    basicsr("adapt", "--weights", checkpoint(scrambled(network)), "--blocks", 5, "-o", "deep.pth")
    deeper = load("deep.pth").train().requires_grad_()
    images = torch.rand(1, 3, 20, 30)
    output = deeper(images)
    assert torch.equal(output, network.train()(images))
    output.square().sum().backward()
    family = family_of(deeper)
    assert len(family.blocks(deeper)) == 5
    for block in family.blocks(deeper):
        assert all(end.weight.grad.any() for end in family.branch_ends(block))


def test_it_is_a_warm_start_and_tables_mark_it(data, basicsr):
    source = checkpoint(upscaler(3))
    words = ("--weights", source, "--scale", 2, "--blocks", 2, "--data", data / "HR")
    basicsr("adapt", *words, "-o", "new.pth")
    basicsr("export", "--weights", "new.pth", "-o", "new.safetensors")
    images = torch.rand(1, 3, 9, 9)
    assert gap(load("new.pth")(images), load("new.safetensors")(images)) == 0
    network = SMALL | {"n_blocks": 2, "scale": 2}
    text = basicsr("test", "-opt", scoring_file(data, "new.safetensors", network_g=network))
    assert "adapted from x3" in text and scores_of()["scores"]["Held"]["psnr"] > 30
    assert "| adapted" in basicsr("report", "results")
    file = train_file(data, steps=1, network_g=network, path__pretrain_network_g="new.pth")
    assert logged(basicsr("train", "-opt", file), "l_pix")[0] < 0.04
    basicsr("test", "-opt", file)
    assert "adapted" not in scores_of()


def test_what_cannot_be_adapted_is_refused_and_nothing_is_written(data, basicsr):
    def refusal(*words, weights="net.pth", out="new.pth"):
        return basicsr.refuses("adapt", "--weights", weights, "-o", out, *words)

    checkpoint(LMLT(8, 2))
    save_image(photo(20, 20), "few/a.png")
    save_image(photo(1, 1), "few/b.png")
    assert "too few" in refusal("--scale", 2, "--data", "few")
    Path("few/c.jpg").write_text("no image")
    assert "c.jpg" in refusal("--scale", 2, "--data", "few")
    assert "absent" in refusal("--scale", 2, "--data", data / "HR", "absent")
    assert "--scale with --data" in refusal("--scale", 2)
    assert "its own 2" in refusal("--blocks", 1) and "its own 2" in refusal("--blocks", 10**9)
    assert "would overwrite input" in refusal("--blocks", 3, out="net.pth")
    assert ".safetensors" in refusal("--blocks", 3, out="new.onnx")
    bare = checkpoint(ESCANet(8, 1, layout="wide", layer_norm=False), "bare.pth")
    assert "changes nothing" in refusal("--blocks", 2, weights=bare)
    assert not list(Path().glob("new.*"))


def test_at_scale_1_it_starts_by_handing_on_its_input(published_weights, benchmarks, basicsr):
    gt = pixels_of(benchmarks / "Set5/HR/butterfly.png")
    photo_file = benchmarks / "Set5/HR/bird.png"
    words = ("--scale", 1, "--data", photo_file, "--passes", 1, "-o", "x1.pth")
    basicsr("adapt", "--weights", published_weights / "LMLT_Tiny_x2.pth", *words)
    assert np.abs(upscale(gt, "x1.pth") / 1 - gt).mean() < 0.5
