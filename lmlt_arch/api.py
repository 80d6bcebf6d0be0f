"""The functions that `lmlt_arch` offers to programs."""

import os
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import nn

from lmlt_arch.common.errors import UserError, require
from lmlt_arch.engine.derived import tune_any
from lmlt_arch.engine.devices import pick_device
from lmlt_arch.engine.tuned import Tuned
from lmlt_arch.images.formats import MAX_PIXELS
from lmlt_arch.images.pictures import Picture
from lmlt_arch.images.reading import check_size, from_pil
from lmlt_arch.plugin.rebuilding import load_network, rebuild
from lmlt_arch.upscaling.pixels import upscale_pixels
from lmlt_arch.weights.own import DEFAULT_SCALE, PHOTO

ImageLike = TypeVar("ImageLike", Image.Image, np.ndarray)


def load(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    precision: str = "float32",
    opt: str | os.PathLike[str] | None = None,
) -> Tuned:
    """A checkpoint's network on the tuned path, for float32 in 0 to 1 of shape (N, C, H, W).

    `path` is a checkpoint, or a published name such as "LMLT_Tiny_x4", which is downloaded once.
    `device` may be "auto". `precision` is "float32", "bfloat16" or "float16". `opt` is an option
    file whose `network_g` decides, for a checkpoint that does not record its own.
    """
    return tune_any(rebuild(path, opt).network.to(pick_device(device)), precision)


def upscale(
    image: ImageLike,
    weights: str | os.PathLike[str] | nn.Module = PHOTO[DEFAULT_SCALE],
    *,
    ensemble: bool = False,
    max_pixels: int = MAX_PIXELS,
) -> ImageLike:
    """Enlarges a PIL image, or an array of shape (H, W) or (H, W, 1 to 4), into one of its kind.

    Arrays are grey or RGB, then alpha if any, as uint8, uint16, or floats in 0 to 1. `weights` is
    what `load` takes, and then the best device is used, or what `load` returned.
    """
    model = weights if isinstance(weights, nn.Module) else load(weights, device="auto")
    if isinstance(image, Image.Image):
        check_size(image.width, image.height, max_pixels, "The image")
        picture = from_pil(image)
        return Picture(upscale_pixels(model, picture.pixels, ensemble), picture.profile).to_pil()

    if not isinstance(image, np.ndarray):
        raise UserError(f"Expected a PIL image or a NumPy array, not a {type(image).__name__}.")
    if image.ndim not in (2, 3) or image.size == 0 or np.atleast_3d(image).shape[2] > 4:
        raise UserError(f"Expected a shape of (H, W) or (H, W, 1 to 4), not {image.shape}.")
    check_size(image.shape[1], image.shape[0], max_pixels, "The image")
    in_range = image.dtype.kind == "f" and image.min() >= -0.5 and image.max() <= 1.5
    if image.dtype not in (np.uint8, np.uint16) and not in_range:
        raise UserError(
            f"Expected uint8, uint16 or floats in 0 to 1, not these {image.dtype} values."
        )
    enlarged = upscale_pixels(model, np.atleast_3d(image), ensemble)
    return enlarged if image.ndim == 3 else enlarged[..., 0]


def register_spandrel() -> None:
    """Makes `spandrel.ModelLoader` detect and run both networks. Calling it twice is harmless."""
    require("spandrel", "spandrel")
    from lmlt_arch.weights.spandrel_support import register

    register(load_network)
