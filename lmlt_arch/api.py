"""The functions that `lmlt_arch` offers to programs."""

import os
from functools import cache
from typing import Any, TypeVar, overload

import numpy as np
import torch
from PIL import Image
from torch import nn

from lmlt_arch.common.errors import UserError, require
from lmlt_arch.engine import AUTO
from lmlt_arch.engine.fast_path import FastModel, accelerate
from lmlt_arch.engine.placing import placed
from lmlt_arch.images.formats import MAX_PIXELS
from lmlt_arch.upscaling.values import upscale_value
from lmlt_arch.weights.blending import load_or_blend
from lmlt_arch.weights.names import DEFAULT_SCALE, PHOTO

ImageLike = TypeVar("ImageLike", Image.Image, np.ndarray, torch.Tensor)
Weights = str | os.PathLike[str] | nn.Module


def load(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    precision: str = AUTO,
    opt: str | os.PathLike[str] | None = None,
    detail: float | None = None,
    blend: float | None = None,
) -> FastModel:
    """Loads a network onto the fast path. It takes float32 in 0 to 1, of shape (N, C, H, W).

    `path` is a checkpoint, or a published name such as "LMLT_Tiny_x4", which is downloaded once.
    `device` may be "auto". `precision` is "float32", "bfloat16", "float16" or "auto", which is
    float32 except when `upscale` makes 8 bits on a GPU. `opt` is an option file whose `network_g`
    decides, for a checkpoint that does not record its own. With the name of our photo weights,
    `detail` blends them from 0 (faithful) to 1 (sharp). With a fine-tuned checkpoint, `blend`
    goes from 0 (the weights that its run started from) to 1 (its own).
    """
    if opt is not None and detail is not None:
        raise UserError("`detail` is for our photo weights, and cannot go with `opt`.")
    loaded = load_or_blend(path, detail, opt, blend=blend)
    return accelerate(placed(loaded.network, device), precision)


@overload
def upscale(
    image: ImageLike,
    weights: Weights | None = ...,
    *,
    detail: float | None = ...,
    ensemble: bool = ...,
    max_pixels: int = ...,
    white_level: int | None = ...,
) -> ImageLike: ...


@overload
def upscale(
    image: str | os.PathLike[str],
    weights: Weights | None = ...,
    *,
    detail: float | None = ...,
    ensemble: bool = ...,
    max_pixels: int = ...,
    white_level: int | None = ...,
) -> Image.Image: ...


def upscale(
    image: Any,
    weights: Weights | None = None,
    *,
    detail: float | None = None,
    ensemble: bool = False,
    max_pixels: int = MAX_PIXELS,
    white_level: int | None = None,
) -> Any:
    """Upscales a PIL image, an array, a tensor or a file. A file gives a PIL image.

    Arrays are (H, W) or (H, W, C), and tensors (C, H, W) or (N, C, H, W). The channels are grey or
    RGB, then alpha if any, as uint8, uint16, or floats in 0 to 1. `weights` is what `load` takes,
    and then the best device is used, or what `load` returned. Without it, our photo weights
    upscale by 4. Their `detail` goes from 0 (faithful) to 1 (sharp), and by default is 1, or 0 for
    measured data.

    uint16 and dim images are measured data, whose result is corrected so that its reduction is the
    input again. With `white_level`, or weights that were trained on 16 bits, there is no
    correction. The network then gets uint16 divided by that level, and other types as they are.
    """
    if isinstance(weights, nn.Module) and detail is not None:
        raise UserError("`detail` cannot change a loaded network. Pass it to `load`.")

    @cache
    def model_for(usual_detail: float) -> nn.Module:
        if isinstance(weights, nn.Module):
            return weights
        if weights is not None:
            return load(weights, device="auto", detail=detail)
        chosen = usual_detail if detail is None else detail
        return load(PHOTO[DEFAULT_SCALE], device="auto", detail=chosen)

    return upscale_value(model_for, image, ensemble, max_pixels, white_level)


def register_spandrel() -> None:
    """Makes `spandrel.ModelLoader` detect and run both networks. Calling it twice is harmless."""
    require("spandrel", "spandrel")
    from lmlt_arch.weights.spandrel_support import register

    register()
