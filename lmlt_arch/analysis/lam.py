"""Local attribution maps (Gu and Dong, CVPR 2021): which input pixels a patch depends on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from lmlt_arch.analysis.figures import Patch, new_figure, show
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels
from lmlt_arch.upscaling.pixels import image_channels
from lmlt_arch.weights.loading import Loaded

STEPS = 50
KERNEL_SIDE = 9
SIGMA = 1.2
PATCH_SIDE = 16
FAINTEST = 1e-4  # on a linear scale, all but the patch itself would be white


def blurred(image: Pixels, step: int) -> Tensor:
    """Returns point `step` of the path from a blurred image to the sharp one, as (1, 3, H, W)."""
    sigma = SIGMA * (1 - step / STEPS) + 1e-5
    taps = np.exp(-0.5 * ((np.arange(KERNEL_SIDE) - KERNEL_SIDE // 2) / sigma) ** 2)
    taps /= taps.sum()
    result = cv2.sepFilter2D(image, cv2.CV_64F, taps, taps, borderType=cv2.BORDER_REFLECT_101)
    return torch.from_numpy(result).permute(2, 0, 1)[None]


def detector(output: Tensor, patch: Patch) -> Tensor:
    """Measures how much edge the patch holds."""
    pixels = output[(..., *patch.slices)]
    corner = pixels[..., :-1, :-1]
    across = pixels[..., :-1, 1:] - corner
    down = pixels[..., 1:, :-1] - corner
    return (across**2 + down**2 + 1e-12).sqrt().sum()  # the root of zero has no slope


def attribute(network: nn.Module, image: Pixels, patch: Patch, label: str = "") -> Pixels:
    """Returns the signed attribution as (H, W). It sums to about the rise of the detector."""
    weight = next(network.parameters())
    grey = image_channels(network) == 1
    total = torch.zeros(image.shape[:2], dtype=torch.float64)
    before = blurred(image, 0)
    for step in tqdm(range(1, STEPS + 1), desc=label, unit="step", leave=False, disable=None):
        after = blurred(image, step)
        point = after.to(weight, copy=True).requires_grad_()
        output = network(point.mean(1, keepdim=True) if grey else point)
        (gradient,) = torch.autograd.grad(detector(output, patch), point)
        total += (gradient.cpu() * (after - before)).sum((0, 1))  # the mean's 1/m cancels the m
        before = after
    return total.numpy()


def as_map(attribution: Pixels) -> Pixels:
    magnitude = np.abs(attribution)
    return magnitude / magnitude.max() if magnitude.max() > 1e-12 else np.zeros_like(magnitude)


def diffusion_index(attribution_map: Pixels) -> float:
    values = np.sort(attribution_map.ravel()) + 1e-7
    ranks = 2 * np.arange(1, values.size + 1) - values.size - 1
    gini = (ranks * values).sum() / (values.size * values.sum())
    return float(100 * (1 - gini))


def draw(image: Pixels, patch: Patch, models: list[Loaded], maps: list[Pixels]) -> Any:
    from matplotlib.colors import LinearSegmentedColormap, LogNorm

    h, w = image.shape[:2]
    columns = len(models) + 1
    figure = new_figure(2.6 * columns + 0.7, 2.6 * min(h / w, 2) + 0.6)
    panels = figure.subplots(1, columns)
    show(panels[0], image, "Input")
    reds = LinearSegmentedColormap.from_list(
        "attribution", ["white", "#fc9272", "#de2d26", "#67000d"]
    )
    for axes, model, values in zip(panels[1:], models, maps, strict=True):
        caption = f"{model.label}\nDI {diffusion_index(values):.2f}"
        drawn = show(axes, values.clip(FAINTEST), caption, cmap=reds, norm=LogNorm(FAINTEST, 1))
        axes.imshow(image.mean(2), cmap="gray", vmin=0, vmax=1, alpha=0.12)
    for axes in panels:
        patch.outline(axes, models[0].scale, colour="#1f4fff")
    figure.colorbar(
        drawn,
        panels[-1].inset_axes((1.04, 0, 0.04, 1)),
        label="Attribution",
        format="%g",
    )
    return figure
