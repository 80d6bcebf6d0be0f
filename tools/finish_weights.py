"""Refits the last layer of photo weights, so that flat colours stay flat: see docs/weights.md.

Training leaves errors of up to ten levels in the corners, where the convolutions meet their zero
padding. The last layer is linear, so it can cancel them along directions that photos hardly use.
"""

import argparse
import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.archs.lmlt_arch import CELL
from lmlt_arch.common.files import write_atomically
from lmlt_arch.config.degradation import DegradationOptions
from lmlt_arch.config.schema import validate
from lmlt_arch.data.degradations import DegradedPair
from lmlt_arch.data.patterns import draw_pattern
from lmlt_arch.upscaling.pixels import as_batch
from lmlt_arch.weights.checkpoints import encode_checkpoint
from lmlt_arch.weights.loading import load_network

PHOTOS, PATTERNS = 60, 10
TOLERANCE = 1.4  # levels
PENALTIES = (300, 3_000, 30_000)  # on what exceeds it. Raising them in turn converges faster
CHECKER_WEIGHT = 0.0003
_LINES = torch.tensor([0, 1, 2, 3, 8, 23, 32, -4, -3, -2, -1]) % CELL
PLACES = (_LINES[:, None] * CELL + _LINES).flatten()  # the corners, the edges, and a few inside


def last_inputs(network: nn.Module, image: Tensor) -> Tensor:
    """Returns a row for each pixel: what the last convolution sees there, and 1 for its bias."""
    seen: list[Tensor] = []
    last = network.get_submodule("to_img.0")
    with last.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        network(image.expand(1, 3, CELL, CELL))
    return F.pad(F.unfold(seen[0], 3, padding=1)[0].T, (0, 1), value=1.0)


def usual_images(folder: Path) -> Iterator[Tensor]:
    """They are degraded, or else the change would amplify noise."""
    steps = validate(DegradationOptions, {"preset": "faithful"})
    for file in random.choices(sorted(folder.iterdir()), k=PHOTOS):
        gt = np.array(Image.open(file).convert("RGB").resize((4 * CELL, 4 * CELL)))
        yield as_batch(DegradedPair(gt, 4, steps).pixels)
    for _ in range(PATTERNS):
        yield as_batch(draw_pattern(CELL, 1, grey=False))


def checkerboards() -> Iterator[Tensor]:
    for cell, (dark, light) in itertools.product((1, 2, 3, 4, 8), ((0, 1), (1, 0), (0.25, 0.75))):
        lines = torch.arange(CELL) // cell
        yield dark + (light - dark) * ((lines[:, None] + lines) % 2).float()


def refit(network: nn.Module, folder: Path) -> None:
    """Makes the change that meets the tolerance, and moves the usual images least."""
    usual = torch.cat([last_inputs(network, image) for image in usual_images(folder)]).double()
    variances, axes = torch.linalg.eigh(usual.T @ usual / len(usual))
    whiten = (axes / (variances + 1e-7 * variances.max()).sqrt()).float() / 255

    colours = torch.cartesian_prod(*[torch.linspace(0, 1, 5)] * 3)[..., None, None]
    flats, boards = (
        torch.stack([last_inputs(network, image)[PLACES] for image in images])
        for images in (colours, checkerboards())
    )
    weight, bias = network.get_submodule("to_img.0").parameters()
    before = torch.cat([weight.flatten(1), bias[:, None]], 1).T
    change = torch.zeros(
        before.shape, requires_grad=True
    )  # its unit moves a usual image by a level

    def levels(rows: Tensor) -> Tensor:
        return 255 * (rows @ (before + whiten @ change)).clamp(0, 1).unflatten(2, (3, -1))

    def excess(errors: Tensor) -> Tensor:
        return (errors.abs() - TOLERANCE).relu().square().mean()

    def objective() -> float:
        change.grad, grey = None, levels(boards)
        faults = excess(levels(flats) - 255 * colours.transpose(1, 2))
        faults += CHECKER_WEIGHT * excess(grey - grey.mean(2, keepdim=True))
        loss = change.square().sum(0).mean() + penalty * faults
        loss.backward()
        return loss.item()

    for penalty in PENALTIES:  # noqa: B007
        torch.optim.LBFGS([change], max_iter=80, line_search_fn="strong_wolfe").step(objective)
    after = (before + whiten @ change.detach()).T
    weight.copy_(after[:, :-1].reshape(weight.shape))
    bias.copy_(after[:, -1])
    print(f"Photos change by {change.square().sum(0).mean().sqrt().item():.2f} levels, as an RMS.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("images", type=Path, help="a folder of training images")
    parser.add_argument("out", type=Path)
    parser.add_argument("--mix", nargs=2, metavar=("OTHER", "SHARE"), help="blend these in first")
    args = parser.parse_args()
    random.seed(0)
    np.random.seed(0)
    network = load_network(args.checkpoint).network
    if args.mix:
        other, share = load_network(args.mix[0]).network, float(args.mix[1])
        for weight, theirs in zip(network.parameters(), other.parameters(), strict=True):
            weight.lerp_(theirs, share)
    refit(network, args.images)
    write_atomically(args.out, encode_checkpoint(network.state_dict(), args.out, {}))


if __name__ == "__main__":
    main()
