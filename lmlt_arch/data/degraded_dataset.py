"""`DamagedPhotoDataset`, which makes its inputs by degrading clean photos."""

import math
import os
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from PIL import Image

from lmlt_arch.common.errors import UserError, require
from lmlt_arch.config.degradation import DegradedDatasetOptions
from lmlt_arch.config.schema import validate
from lmlt_arch.data.augmentation import flip_and_rotate, vary_colours
from lmlt_arch.data.base_dataset import CLEAN_KEY, BaseDataset
from lmlt_arch.data.bicubic import pillow_resize, trim
from lmlt_arch.data.degradations import DegradedPair, ScreenPair, happens_if_set
from lmlt_arch.data.patterns import draw_pattern
from lmlt_arch.images.raster import Pixels, as_rgb


class DegradedDataset(BaseDataset):
    """A training sample follows from the seed that the loader sets, and any other from its name."""

    options: DegradedDatasetOptions

    def __init__(self, opt: dict[str, Any], channels: int = 3) -> None:
        """It takes BasicSR's dict and checks that itself, since BasicSR's scripts build it too."""
        keys = {k: v for k, v in opt.items() if v is not None and k not in ("phase", "scale")}
        options = validate(DegradedDatasetOptions, keys)
        scale = opt["scale"]
        if not os.path.isdir(options.dataroot_gt):
            raise UserError(f"dataroot_gt: there is no folder {options.dataroot_gt}.")
        if options.dataroot_lq is not None:
            raise UserError("dataroot_lq: this set makes its own inputs, so remove the key.")
        if any(steps and steps.video for steps in (options.damage, options.damage.earlier)):
            require("av", "video")  # now, and not at the first sample that draws the step
        super().__init__(options.dataroot_gt, options, opt["phase"], scale, channels)
        sizes = {key: self.reader.header(key) for key in self._listed_keys()}
        self.is_raw = self.reader.is_raw
        self.patch_side = options.gt_size or 0
        self._survey(sizes)
        if self.training:
            options.check_patch_size(scale, "gt_size")
            self._draw_by_area(sizes)
            small = sum(min(size[:2]) < self.patch_side for size in sizes.values())
            if small:
                self.notes.append(
                    f"{small:,} of {len(sizes):,} images are smaller than gt_size "
                    f"{self.patch_side}, and are mirrored to fill a patch."
                )
        else:
            for key, size in sizes.items():
                if min(size[:2]) < scale:
                    file = self.reader.locate(key)
                    raise UserError(f"{file} is too small to be reduced by {scale}.")

    def draw(self, index: int) -> DegradedPair:
        key = self.paths[index]
        grey = self.channels == 1
        if self.training and happens_if_set(self.options.patterns):
            return ScreenPair(draw_pattern(self.patch_side, self.scale, grey), self.scale)
        photo = self.reader.opaque(key)
        gt = self._patch(photo) if self.training else self._stretched(trim(photo, self.scale))
        gt = self._in_channels(gt, self.reader.locate(key))
        gt = np.ascontiguousarray(as_rgb(gt), gt.dtype.newbyteorder("="))
        steps = self.options.damage
        name = self.reader.stem(key).encode(errors="replace")
        with nullcontext() if self.training else seeded(zlib.crc32(name, steps.seed)):
            return DegradedPair(gt, self.scale, steps, grey)

    def _patch(self, photo: Pixels) -> Pixels:
        side = self.patch_side
        taken = math.ceil(side / random.uniform(*self.options.gt_zoom))
        taken = max(min(taken, *photo.shape[:2]), side)  # no photo is shrunk only to be mirrored
        top, left = (random.randint(0, max(length - taken, 0)) for length in photo.shape[:2])
        patch = photo[top : top + taken, left : left + taken].astype(photo.dtype.newbyteorder("="))
        patch = self._stretched(patch)
        if taken > side:  # a softer kernel would teach the network to be soft
            patch = pillow_resize(patch, (side, side), Image.Resampling.LANCZOS)
        missing = [(0, side - length) for length in patch.shape[:2]]
        patch = np.pad(patch, [*missing, (0, 0)], "symmetric")
        patch = vary_colours(patch, self.options.gt_recolour, self.options.gt_contrast)
        return flip_and_rotate([patch], self.options.use_hflip, self.options.use_rot)[0]

    def images_of(self, drawn: DegradedPair) -> dict[str, Pixels]:
        images = {"lq": drawn.pixels, "gt": drawn.gt}
        images |= {CLEAN_KEY: drawn.clean} if self.with_clean else {}
        if self.channels == 1:
            images = {key: pixels[..., 1:2] for key, pixels in images.items()}
        return images

    def __getitem__(self, index: int) -> dict[str, Any]:
        path = self.reader.locate(self.paths[index])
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
