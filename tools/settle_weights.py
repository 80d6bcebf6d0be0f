"""Trains colour faults out of our drawing weights, before finish_weights.py: see docs/weights.md.

The last layer alone cannot cancel all of them. Here every layer learns to keep flat colours and the
hues of text and checkerboards, while the results on degraded drawings are held to what they were.
"""

import argparse
import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from finish_weights import astray_directions, checkerboards, texts
from PIL import Image
from torch import Tensor, nn

from lmlt_arch.archs.lmlt_arch import CELL
from lmlt_arch.common.files import write_atomically
from lmlt_arch.config.degradation import DegradationOptions
from lmlt_arch.config.schema import validate
from lmlt_arch.data.degradations import DegradedPair
from lmlt_arch.optimizers.soap import SOAP
from lmlt_arch.upscaling.pixels import as_batch
from lmlt_arch.weights.checkpoints import encode_checkpoint
from lmlt_arch.weights.loading import load_network

DRAWINGS = 200
ITERATIONS = 900
LEARNING_RATE = 4e-4
BATCH = 2  # of drawings, and as many flat colours
WORST_VALUES = 64  # of a flat result. They lie in its corners, which a mean would hardly notice
FLAT_WEIGHT = 1.5
HUE_WEIGHT = 0.3


def degraded_drawings(folder: Path) -> Iterator[Tensor]:
    steps = validate(DegradationOptions, {"preset": "drawing"})
    for file in random.choices(sorted(folder.iterdir()), k=DRAWINGS):
        gt = np.array(Image.open(file).convert("RGB").crop((0, 0, 4 * CELL, 4 * CELL)))
        yield as_batch(DegradedPair(gt, 4, steps).pixels)


def settle(network: nn.Module, folder: Path) -> None:
    """All three losses are in levels."""
    drawings = torch.cat(list(degraded_drawings(folder)))
    before = 255 * torch.cat([network(drawing[None]) for drawing in drawings])
    pages = list(zip(texts(), astray_directions(), strict=True))
    # Any direction that leads away from grey is a false colour on a checkerboard.
    for board, astray in zip(checkerboards(), itertools.cycle(astray_directions()[::2])):
        pages.append((board.expand(1, 3, CELL, CELL), astray))
    optimizer = SOAP(network.requires_grad_().parameters(), lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, ITERATIONS, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(ITERATIONS):
        chosen = torch.randint(DRAWINGS, (BATCH,))
        colours = torch.empty(BATCH, 3, 1, 1).uniform_(-0.1, 1.1).clamp(0, 1)  # some saturated
        page, astray = random.choice(pages)
        inputs = torch.cat([drawings[chosen], colours.expand(-1, -1, CELL, CELL), page])
        after, flat, text = (255 * network(inputs)).split(BATCH)

        drift = ((after - before[chosen]).square().mean() + 1).sqrt()
        errors = (flat.clamp(0, 255) - 255 * colours).abs().flatten(1)
        unevenness = errors.mean() + errors.topk(WORST_VALUES).values.mean()
        hue = (text.clamp(0, 255).movedim(1, -1) @ astray).abs().mean()
        optimizer.zero_grad()
        (drift + FLAT_WEIGHT * unevenness + HUE_WEIGHT * hue).backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("images", type=Path, help="a folder of training images")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    network = load_network(args.checkpoint).network
    settle(network, args.images)
    write_atomically(args.out, encode_checkpoint(network.state_dict(), args.out, {}))


if __name__ == "__main__":
    main()
