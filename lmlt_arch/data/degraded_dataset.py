"""`DamagedPhotoDataset`: pairs from clean photos alone."""

import math
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.degradation import checked
from lmlt_arch.config.option_file import Options
from lmlt_arch.data.augmentation import varied
from lmlt_arch.data.base_dataset import BaseDataset
from lmlt_arch.data.bicubic import trim
from lmlt_arch.data.degradations import DegradedPair
from lmlt_arch.data.paired_dataset import augmented
from lmlt_arch.data.samples import CLEAN_KEY, in_channels
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels, as_rgb


class DegradedDataset(BaseDataset, Dataset[Any]):
    """A training sample follows from the seed that the loader sets, any other from its name."""

    def __init__(self, section: Options, channels: int = 3) -> None:
        self.settings = checked(section)
        super().__init__(self.settings.model_dump(), channels)
        sizes = {key: self.gt_store.header(key) for key in self._listed_keys()}
        if not sizes:
            raise UserError(f"There are no images in {self.gt_store.root}.")
        sides = {key: min(size[:2]) for key, size in sizes.items()}
        self.shortest_side = min(sides.values()) // self.scale * self.scale
        if not (self.training or self.shortest_side):
            smallest = self.gt_store.locate(min(sides, key=sides.__getitem__))
            raise UserError(f"{smallest} is too small to be reduced by {self.scale}.")
        if self.training and (small := sum(side < self.opt["gt_size"] for side in sides.values())):
            self.notes.append(
                f"{small:,} of {len(sides):,} images are smaller than gt_size "
                f"{self.opt['gt_size']}, and are mirrored to fill a patch."
            )
        self.is_raw = self.gt_store.is_raw
        self._survey(sizes)
        if self.training:
            self._draw_by_area(sizes)

    def draw(self, index: int) -> DegradedPair:
        key, grey = self.paths[index], self.channels == 1
        photo = self.gt_store.opaque(key)
        gt = self._patch(photo) if self.training else self._stretched(trim(photo, self.scale))
        gt = in_channels(gt, self.channels, self.gt_store.locate(key))
        gt = np.ascontiguousarray(as_rgb(gt), gt.dtype.newbyteorder("="))
        damage, name = self.settings.damage, self.gt_store.stem(key).encode(errors="replace")
        with nullcontext() if self.training else seeded(zlib.crc32(name, damage.seed)):
            return DegradedPair(gt, self.scale, damage, grey)

    def _patch(self, photo: Pixels) -> Pixels:
        side = self.opt["gt_size"]
        taken = math.ceil(side / random.uniform(*self.settings.gt_zoom))
        taken = max(min(taken, *photo.shape[:2]), side)  # no photo is shrunk only to be mirrored
        top, left = (random.randint(0, max(length - taken, 0)) for length in photo.shape[:2])
        patch = photo[top : top + taken, left : left + taken].astype(photo.dtype.newbyteorder("="))
        patch = self._stretched(patch)
        if taken > side:
            patch = np.atleast_3d(cv2.resize(patch, (side, side), interpolation=cv2.INTER_AREA))
        missing = [(0, side - length) for length in patch.shape[:2]]
        patch = np.pad(patch, [*missing, (0, 0)], "symmetric")
        patch = varied(patch, self.settings.gt_recolour, self.settings.gt_contrast)
        return augmented([patch], self.opt["use_hflip"], self.opt["use_rot"])[0]

    def images_of(self, drawn: DegradedPair) -> dict[str, Pixels]:
        images = {"lq": drawn.pixels, "gt": drawn.gt}
        images |= {CLEAN_KEY: drawn.clean} if self.with_clean else {}
        if self.channels == 1:
            images = {key: pixels[..., 1:2] for key, pixels in images.items()}
        return images

    def __getitem__(self, index: int) -> dict[str, Any]:
        path = self.gt_store.locate(self.paths[index])
        return self._sample(self.images_of(self.draw(index)), {"gt_path": path, "lq_path": path})


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
