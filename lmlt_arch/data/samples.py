"""From stored pixels to what a network is given, at their depth."""

import numpy as np
from basicsr.utils import img2tensor, rgb2ycbcr
from torch import Tensor

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.option_file import Options
from lmlt_arch.images.raster import Pixels, as_rgb, is_grey
from lmlt_arch.weights.input_range import InputRange

DEPTH_KEY = "bit_depth"  # in a sample: 16 has its result scored and saved in 16 bits
WHITE_KEY = "white_level"  # in a sample of 16 bits: the stored value that 1.0 stands for
CLEAN_KEY = "lq_clean"  # in a sample: the input as it would be without its damage


def in_channels(pixels: Pixels, channels: int, name: object) -> Pixels:
    """(H, W, 1 or 3) as `channels`, where that loses nothing."""
    if channels == 3:
        return as_rgb(pixels)
    if not is_grey(pixels):
        raise UserError(
            f"{name} is in colour, and network_g takes one channel. "
            "To use the luma, set the data set's color to y."
        )
    return pixels[..., :1]


def as_tensor(pixels: Pixels, opt: Options) -> Tensor:
    values = pixels.astype(np.float32, order="C") / np.iinfo(pixels.dtype).max
    if opt["color"] == "y":
        values = rgb2ycbcr(values, y_only=True)[..., None]
    return InputRange.read(opt).normalize(img2tensor(values, bgr2rgb=False))
