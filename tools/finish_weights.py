"""Refits the last layer of our weights, so that flat colours stay flat: see docs/weights.md.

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
from PIL import Image, ImageColor, ImageDraw
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.archs.lmlt_arch import CELL
from lmlt_arch.common.files import write_atomically
from lmlt_arch.config.degradation import DegradationOptions
from lmlt_arch.config.schema import validate
from lmlt_arch.data.degradations import DegradedPair
from lmlt_arch.data.patterns import draw_pattern
from lmlt_arch.upscaling.pixels import as_batch
from lmlt_arch.weights.blending import blended
from lmlt_arch.weights.checkpoints import encode_checkpoint
from lmlt_arch.weights.loading import load_network

PHOTOS = 60
PATTERNS = 10
NOISE = 8 / 255
TOLERANCE = 1.4  # levels
PENALTIES = (300, 3_000, 30_000)  # on what exceeds it. Raising them in turn converges faster
CHECKER_WEIGHT = 3e-4
TEXT_WEIGHT = 2e-5
INKS = ("red", "lime", "blue", "cyan", "magenta", "yellow")
DETAILS = (0.3, 0.6)  # a blend of two flat results need not be flat
# Clamping hides an overshoot at 0 and 1, so most colours lie a little inside.
_SHADES = (torch.linspace(0.02, 0.98, 6), torch.tensor([0.0, 1.0]))
COLOURS = torch.cat([torch.cartesian_prod(shades, shades, shades) for shades in _SHADES])
_LINES = torch.tensor([0, 1, 2, 3, 7, 23, 32, -4, -3, -2, -1]) % CELL
PLACES = (_LINES[:, None] * CELL + _LINES).flatten()  # the corners, the edges, and a few inside


def last_inputs(network: nn.Module, image: Tensor) -> Tensor:
    """Returns a row for each pixel: what the last convolution sees there, and 1 for its bias."""
    seen: list[Tensor] = []
    last = network.get_submodule("to_img.0")
    with last.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        network(image.expand(1, 3, CELL, CELL))
    return F.pad(F.unfold(seen[0], 3, padding=1)[0].T, (0, 1), value=1.0)


def last_matrix(network: nn.Module) -> Tensor:
    weight, bias = network.get_submodule("to_img.0").parameters()
    return torch.cat([weight.flatten(1), bias[:, None]], 1).T


def usual_images(folder: Path) -> Iterator[Tensor]:
    """They are degraded, or else the change would amplify noise."""
    steps = validate(DegradationOptions, {"preset": "faithful"})
    for file in random.choices(sorted(folder.iterdir()), k=PHOTOS):
        gt = np.array(Image.open(file).convert("RGB").resize((4 * CELL, 4 * CELL)))
        image = as_batch(DegradedPair(gt, 4, steps).pixels)
        yield image
        yield (image + NOISE * torch.randn_like(image)).clamp(0, 1)
    for _ in range(PATTERNS):
        yield as_batch(draw_pattern(CELL, 1, grey=False))


def checkerboards() -> Iterator[Tensor]:
    for cell, (dark, light) in itertools.product((1, 2, 3, 4, 8), ((0, 1), (1, 0), (0.25, 0.75))):
        lines = torch.arange(CELL) // cell
        yield dark + (light - dark) * ((lines[:, None] + lines) % 2).float()


def texts() -> Iterator[Tensor]:
    for ink, paper in itertools.product(INKS, ("white", "black")):
        page = Image.new("RGB", (CELL, CELL), paper)
        words = "Sphinx of\nblack quartz\njudge 5678\nmy vow"
        ImageDraw.Draw(page).text((0, -3), words, ink, font_size=12)
        yield as_batch(np.array(page))


def astray_directions() -> Tensor:
    """For each of the texts, the direction that leads away from all shades and tints of its ink."""
    inks = torch.tensor([ImageColor.getrgb(ink) for ink in INKS]).float().repeat_interleave(2, 0)
    return F.normalize(torch.linalg.cross(inks, torch.ones(1, 3)))


def refit(network: nn.Module, folder: Path, faithful: nn.Module | None) -> None:
    """Makes the change that meets the tolerance, and moves the usual images least."""
    usual = torch.cat([last_inputs(network, image) for image in usual_images(folder)]).double()
    variances, axes = torch.linalg.eigh(usual.T @ usual / len(usual))
    whiten = (axes / (variances + 1e-7 * variances.max()).sqrt()).float() / 255

    colours = COLOURS[..., None, None]
    blends = {1.0: network}
    if faithful:
        blends |= {detail: blended(faithful, network, detail) for detail in DETAILS}
    probes = {
        detail: [
            torch.stack([last_inputs(blend, image)[PLACES] for image in images])
            for images in (colours, checkerboards(), texts())
        ]
        for detail, blend in blends.items()
    }
    astray = astray_directions()[:, None, :, None]
    # A change of one unit moves a usual image by a level.
    change = torch.zeros(last_matrix(network).shape, requires_grad=True)

    def excess(errors: Tensor) -> Tensor:
        return (errors.abs() - TOLERANCE).relu().square().mean()

    def faults(detail: float) -> Tensor:
        matrix = last_matrix(blends[detail]) + detail * whiten @ change
        flat, grey, text = (
            255 * (rows @ matrix).clamp(0, 1).unflatten(2, (3, -1)) for rows in probes[detail]
        )
        return (
            excess(flat - 255 * colours.transpose(1, 2))
            + CHECKER_WEIGHT * excess(grey - grey.mean(2, keepdim=True))
            + TEXT_WEIGHT * excess((text * astray).sum(2))
        )

    def objective() -> float:
        change.grad = None
        loss = change.square().sum(0).mean() + penalty * sum(map(faults, blends))
        loss.backward()
        return loss.item()

    for penalty in PENALTIES:  # noqa: B007
        torch.optim.LBFGS([change], max_iter=80, line_search_fn="strong_wolfe").step(objective)
    after = (last_matrix(network) + whiten @ change.detach()).T
    weight, bias = network.get_submodule("to_img.0").parameters()
    weight.copy_(after[:, :-1].reshape(weight.shape))
    bias.copy_(after[:, -1])
    print(f"Images change by {change.square().sum(0).mean().sqrt().item():.2f} levels, as an RMS.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("images", type=Path, help="a folder of training images")
    parser.add_argument("out", type=Path)
    parser.add_argument("--mix", nargs=2, metavar=("OTHER", "SHARE"), help="blend these in first")
    parser.add_argument("--faithful", help="for sharp weights, the other end of their blends")
    args = parser.parse_args()
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    network = load_network(args.checkpoint).network
    if args.mix:
        network = blended(network, load_network(args.mix[0]).network, float(args.mix[1]))
    refit(network, args.images, load_network(args.faithful).network if args.faithful else None)
    write_atomically(args.out, encode_checkpoint(network.state_dict(), args.out, {}))


if __name__ == "__main__":
    main()
