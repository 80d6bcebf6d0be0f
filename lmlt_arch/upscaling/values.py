"""Upscales what a program passes in: a path, a PIL image, an array or a tensor."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.images.decoders import Header
from lmlt_arch.images.decoders.pillow import from_pil, profile_of
from lmlt_arch.images.depth import FULL_RANGE
from lmlt_arch.images.measured import is_measured
from lmlt_arch.images.raster import Pixels, Raster
from lmlt_arch.images.reading import check_size, read_header, read_image
from lmlt_arch.upscaling.images import upscale_image
from lmlt_arch.weights.names import MEASURED_DETAIL, STILL_DETAIL


def upscale_value(
    model_for: Callable[[float], nn.Module],
    image: object,
    ensemble: bool,
    max_pixels: int,
    white_level: int | None,
) -> object:
    """`model_for` returns the network for the detail that suits the image by default."""
    if white_level is not None and not 0 < white_level <= FULL_RANGE:
        raise UserError(f"white_level must be from 1 to {FULL_RANGE:,}, not {white_level}.")

    def upscale(pixels: Pixels, declared: bool) -> Pixels:
        measured = is_measured([pixels], declared)
        model = model_for(MEASURED_DETAIL if measured else STILL_DETAIL)
        return upscale_image(
            model,
            pixels,
            ensemble=ensemble,
            progress=None,
            measured=measured,
            white_level=white_level,
        )

    def array(pixels: Pixels) -> Pixels:
        _check_array(pixels, max_pixels)
        upscaled = upscale(np.atleast_3d(pixels), pixels.dtype == np.uint16)
        return upscaled if pixels.ndim == 3 else upscaled[..., 0]

    if isinstance(image, np.ndarray):
        return array(image)
    if isinstance(image, Tensor):
        planes = [torch.from_numpy(array(each)).permute(2, 0, 1) for each in _as_arrays(image)]
        return (torch.stack(planes) if image.ndim == 4 else planes[0].contiguous()).to(image)
    if isinstance(image, Image.Image):
        check_size(image.width, image.height, max_pixels, "The image")
        raster = from_pil(image, profile_of(image))
        declared = raster.pixels.dtype == np.uint16 or _is_from_a_measured_tiff(image)
        _warn_of_other_frames(image)
    elif isinstance(image, str | os.PathLike):
        header = read_header(Path(image))
        raster = _read_for_pillow(Path(image), header, max_pixels)
        declared = header.measured
    else:
        kind = type(image).__name__
        raise UserError(f"Expected a path, a PIL image, a NumPy array or a tensor, not a {kind}.")
    return replace(raster, pixels=upscale(raster.pixels, declared)).to_pil()


def _is_from_a_measured_tiff(image: Image.Image) -> bool:
    """Whether the image is a page of a TIFF file whose header declares measurements."""
    file = Path(os.fsdecode(getattr(image, "filename", "")))
    return image.format == "TIFF" and file.is_file() and read_header(file).measured


def _warn_of_other_frames(image: Image.Image) -> None:
    # A JPEG's further images are previews and gain maps.
    frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if frames > 1:
        warnings.warn(
            f"The image has {frames} frames, and the result has only the current one. "
            "`basicsr upscale` keeps them all.",
            stacklevel=4,
        )


def _check_array(image: Pixels, max_pixels: int) -> None:
    if image.ndim not in (2, 3) or image.size == 0 or np.atleast_3d(image).shape[2] > 4:
        raise UserError(f"Expected a shape of (H, W) or (H, W, 1 to 4), not {image.shape}.")
    check_size(image.shape[1], image.shape[0], max_pixels, "The image")
    in_range = image.dtype.kind == "f" and image.min() >= -0.5 and image.max() <= 1.5
    if image.dtype not in (np.uint8, np.uint16) and not in_range:
        raise UserError(
            f"Expected uint8, uint16 or floats in 0 to 1, not these {image.dtype} values."
        )


def _as_arrays(images: Tensor) -> Pixels:
    if images.ndim not in (3, 4) or images.numel() == 0 or images.shape[-3] > 4:
        raise UserError(
            "Expected a tensor of shape (C, H, W) or (N, C, H, W), with 1 to 4 channels, "
            f"not {tuple(images.shape)}."
        )
    batch = images.detach().cpu().reshape(-1, *images.shape[-3:]).permute(0, 2, 3, 1)
    return (batch.float() if batch.is_floating_point() else batch).numpy()


def _read_for_pillow(path: Path, header: Header, max_pixels: int) -> Raster:
    image = read_image(path, max_pixels=max_pixels)
    lost = []
    if header.has_further_images:
        lost.append("only its first image")
    if image.white > 255 and image.pixels.shape[2] > 1:
        if header.measured and (image.colour % 257).any():  # 8 bits hold the multiples of 257
            raise UserError(
                f"{path} has more than 8 bits, and its values end at {image.colour.max()} of "
                f"{FULL_RANGE:,}. A PIL image would round them to 8 bits. To keep them, pass a "
                "uint16 array or use `basicsr upscale`. For a photo in 8 bits, pass "
                "PIL.Image.open(path)."
            )
        image = image.in_8_bits()
        lost.append("8 of its bits, as Pillow holds no more")
    if lost:
        advice = "`basicsr upscale` keeps more"
        warnings.warn(f"Of {path}, the result has {' and '.join(lost)}. {advice}.", stacklevel=4)
    return image
