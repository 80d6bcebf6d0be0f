"""From stored pixels to what a network is given, at their depth."""

from pathlib import Path
from typing import Any

import numpy as np
from basicsr.data.single_image_dataset import SingleImageDataset
from basicsr.utils import img2tensor, rgb2ycbcr
from torch import Tensor
from torchvision.transforms.functional import normalize

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import some
from lmlt_arch.data.cutting import FIRST_ONLY
from lmlt_arch.images.finding import not_images
from lmlt_arch.images.formats import is_picture
from lmlt_arch.images.pictures import Pixels, as_rgb, is_grey
from lmlt_arch.images.reading import read_header, read_picture
from lmlt_arch.plugin.options.option_file import Options

DEPTH_KEY = "bit_depth"  # in a sample: 16 has its result scored and saved in 16 bits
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
    tensor = img2tensor(values, bgr2rgb=False)
    if opt["mean"] or opt["std"]:
        return normalize(tensor, opt["mean"] or [0.0], opt["std"] or [1.0])
    return tensor


class CheckedInputs(SingleImageDataset):
    """Stands in for `SingleImageDataset` on a folder, which reads every file as 8-bit colour."""

    paths: list[str]

    def __init__(self, opt: Options, channels: int) -> None:
        super().__init__({key: value for key, value in opt.items() if value is not None})
        self.opt, self.channels = opt, channels
        self.notes = not_images(sorted(p for p in self.paths if not is_picture(Path(p).name)))
        self.paths = [path for path in self.paths if is_picture(Path(path).name)]
        if more := [path for path in self.paths if read_header(Path(path)).more_than_a_picture]:
            self.notes.append(f"{FIRST_ONLY}: {some(more)}.")
        for path in self.paths:
            self._read(path)

    def _read(self, path: str) -> Pixels:
        return in_channels(read_picture(Path(path)).opaque(), self.channels, path)

    def __getitem__(self, index: int) -> dict[str, Any]:
        pixels = self._read(path := self.paths[index])
        return {"lq": as_tensor(pixels, self.opt), "lq_path": path, DEPTH_KEY: 8 * pixels.itemsize}
