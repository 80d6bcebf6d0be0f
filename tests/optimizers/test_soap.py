from pathlib import Path

import pytest
import torch
from helpers import gap, logged, on, saved, train_file, weight_gap

from lmlt_arch.optimizers.soap import SOAP


def fitted(kind, shapes, seed=0, steps=300):
    """The errors of linear maps with strongly correlated inputs, before and after."""
    torch.manual_seed(seed)
    weights = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    problems = []
    for weight in weights:
        size = weight[0].numel()
        inputs = torch.linalg.qr(torch.randn(size, size)).Q * torch.logspace(0, -2, size)
        problems.append((inputs, 0.1 * torch.randn(len(weight), size)))

    def errors():
        pairs = zip(weights, problems, strict=True)
        return torch.stack([((w.flatten(1) - best) @ x).square().sum() for w, (x, best) in pairs])

    optimizer = kind(weights, lr=0.02, betas=(0.9, 0.99))
    before = errors().detach()
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
        optimizer.zero_grad()
        errors().sum().backward()
        optimizer.step()
    return errors().detach() / before


def test_it_fits_correlated_inputs_much_better_than_adam():
    shapes = [(12, 4, 3, 3), (12, 4, 3, 3), (40, 24), (1, 16)]
    assert (fitted(SOAP, shapes) < fitted(torch.optim.Adam, shapes) / 3).all()


def test_a_vector_takes_adams_steps_and_a_frozen_weight_none():
    ours, adams, frozen = (torch.ones(5, requires_grad=True) for _ in range(3))
    optimizers = SOAP([frozen, ours], 0.1), torch.optim.Adam([adams], 0.1, (0.95, 0.99))
    for _ in range(12):
        ours.grad = adams.grad = torch.randn(5)
        for optimizer in optimizers:
            optimizer.step()
    assert gap(ours.detach(), adams.detach()) < 1e-5 and frozen.eq(1).all()


def test_a_run_resumes_between_two_changes_of_basis(data, basicsr, device):
    keys = {"train__optim_g": {"type": "SOAP", "lr": 0.005}, "logger__save_checkpoint_freq": 13}
    file = train_file(data, steps=22, val__val_freq=99, **keys, **on(device))
    losses = logged(basicsr("train", "-opt", file), "l_pix")
    unbroken = saved()
    assert losses[-1] < losses[0] / 2
    Path("experiments/run/training_states/22.state").unlink()
    again = logged(basicsr("train", "-opt", file, "--auto_resume"), "l_pix")
    assert again == pytest.approx(losses[13:], rel=0.02)
    assert device.type == "cuda" or weight_gap(saved(), unbroken) == 0
    assert "betas" in basicsr.refuses(
        "check", "-opt", file, "--force_yml", "train:optim_g:betas=[1]"
    )
