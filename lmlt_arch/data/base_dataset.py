"""What our data sets share: they check their images when they are built, and keep their depth."""

import hashlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from basicsr.utils import img2tensor, rgb2ycbcr
from torch import Tensor
from torch.utils.data import Dataset

from lmlt_arch.common.errors import UserError, first_few
from lmlt_arch.config.schema import DatasetOptions
from lmlt_arch.data.cutting import FIRST_ONLY, STEP
from lmlt_arch.data.lists import listed_keys
from lmlt_arch.data.readers import Header, Reader, open_reader
from lmlt_arch.images.depth import FULL_RANGE, OVERSHOOT, at_white_level, white_level_for
from lmlt_arch.images.raster import Pixels, as_rgb, is_grey
from lmlt_arch.weights.input_range import InputRange

# Keys of a sample, beside BasicSR's.
DEPTH_KEY = "bit_depth"  # with 16, the result is scored and saved in 16 bits
WHITE_KEY = "white_level"  # the 16-bit value that 1.0 stands for
CLEAN_KEY = "lq_clean"  # the input as it would be without its degradations
SET_KEY = "set"  # its place in a list of sets, as a text, since a tensor would need /dev/shm

# The check decodes this many pixels, spread evenly over a larger set. That takes seconds.
DECODED_FOR_TRAINING = 100_000_000
DECODED_FOR_VALIDATION = 1_000_000_000
HASHED_ENTRIES = 16


class BaseDataset(Dataset[Any]):
    as_integers = False  # whether a sample holds its pixels as stored: (H, W, C), 8 or 16 bits
    with_clean = False  # whether a degraded sample also holds the standard bicubic input
    white_level: int | None = None  # of its 16-bit images, if it has any
    fingerprint: str  # of its images, wherever they lie
    files_digest: str  # of a little of every file. It is apart, since older states lack it

    def __init__(
        self, root: str | None, options: DatasetOptions, key: str, scale: int, channels: int
    ) -> None:
        """The images in `root` decide which entries there are.

        `key` is the set's key under `datasets`, and `channels` are those of the network.
        """
        self.options = options
        self.opt = options.for_basicsr(key, scale)
        self.scale = scale
        self.training = key == "train"
        self.channels = 3 if options.color else channels  # the luma is taken from RGB
        self.input_range = InputRange.read(self.opt)
        self.reader = open_reader(Path(root or ""))
        self.notes = self.reader.skipped_notes()  # on what was left out or changed

    def __len__(self) -> int:
        return len(self.paths)

    def _listed_keys(self) -> list[str]:
        listed = self.options.meta_info_file
        keys = listed_keys(self.reader.root, Path(listed)) if listed else self.reader.keys()
        if not (keys):
            raise UserError(f"There are no images in {self.reader.root}.")
        return keys

    def _files(self, entry: Any) -> list[tuple[Reader, str]]:
        """Returns where an entry's images are, with the ground truth first."""
        return [(self.reader, entry)]

    def _survey(self, sizes: dict[Any, Header]) -> None:
        """Makes these the set's entries, and decodes a sample of them."""
        named = {self._files(entry)[0][1]: size for entry, size in sizes.items()}
        alpha = [key for key, size in named.items() if size.alpha]
        if alpha:
            self.notes.append(f"{first_few(alpha)}: any transparent parts are laid over white.")
        more = [key for key, size in named.items() if size.has_further_images]
        if more:
            self.notes.append(f"{FIRST_ONLY}: {first_few(more)}.")
        self.paths = list(sizes)
        self.images = len(sizes)
        self.sizes = {key: (size.height, size.width) for key, size in named.items()}
        areas = [size.height * size.width for size in sizes.values()]
        self.largest = areas.index(max(areas))
        self.pixels = sum(areas)
        budget = DECODED_FOR_TRAINING if self.training else DECODED_FOR_VALIDATION
        every = max(self.pixels // budget + 1, len(self) // 2000 if self.training else 1)
        self._find_white_level(every)
        hashed = hashlib.sha256(repr([(key, size[:2]) for key, size in named.items()]).encode())
        for entry in self.paths[:: math.ceil(len(self) / HASHED_ENTRIES)]:
            for reader, key in self._files(entry):
                hashed.update(reader.content(key))
        self.fingerprint = hashed.hexdigest()[:16]
        hashed = hashlib.sha256()
        for entry in self.paths:
            for reader, key in self._files(entry):
                hashed.update(reader.excerpt(key))
        self.files_digest = hashed.hexdigest()[:16]

    def _find_white_level(self, every: int) -> None:
        """Decodes a sample of the images, and all of them only if the rest may be brighter."""
        stated = self.options.white_level
        brightest = self._brightest(self.paths[::every])
        if brightest is None:
            return
        if every > 1 and not stated and white_level_for(brightest) < FULL_RANGE:
            brightest = self._brightest(self.paths) or brightest
        if stated and brightest > stated:
            raise UserError(
                f"white_level is {stated}, but {self.options.name} has values of {brightest:.0f}."
            )
        self.white_level = stated or white_level_for(brightest)
        if not stated and self.white_level < FULL_RANGE:
            self.notes.append(
                f"Its values end at {brightest:.0f}, so {self.white_level} is taken for white. "
                "If that is wrong, set its white_level."
            )

    def _brightest(self, entries: list[Any]) -> float | None:
        """Returns the highest value in their 16-bit images, or None if they have none."""

        def peaks(entry: Any) -> list[float]:
            found = []
            for (reader, key), excess in zip(self._files(entry), (1, OVERSHOOT), strict=False):
                pixels = self._in_channels(reader.read(key).opaque(), reader.locate(key))
                found += [pixels.max() / excess] if pixels.itemsize > 1 else []
            return found

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return max((peak for found in pool.map(peaks, entries) for peak in found), default=None)

    def _draw_by_area(self, sizes: dict[Any, Header]) -> None:
        """Repeats each entry as often as it has sub-images, so all its parts are equally likely."""
        draws = {entry: math.ceil(h * w / STEP**2) for entry, (h, w, *_) in sizes.items()}
        self.paths = [entry for entry in sizes for _ in range(draws[entry])]

    def _stretched(self, pixels: Pixels) -> Pixels:
        return at_white_level(pixels, self.white_level or FULL_RANGE)

    def _in_channels(self, pixels: Pixels, path: str) -> Pixels:
        """Gives a grey or RGB image the network's number of channels, if that loses nothing."""
        if self.channels == 3:
            return as_rgb(pixels)
        if not is_grey(pixels):
            raise UserError(
                f"{path} is in colour, and network_g takes one channel. "
                "To use the luma, set the data set's color to y."
            )
        return pixels[..., :1]

    def _sample(self, images: dict[str, Pixels], paths: dict[str, str]) -> dict[str, Any]:
        if self.as_integers:
            return {**images, **paths}
        tensors = {key: self._tensor(pixels) for key, pixels in images.items()}
        depth = 8 * images.get("gt", images["lq"]).itemsize
        return {**tensors, **paths, DEPTH_KEY: depth, WHITE_KEY: self.white_level or FULL_RANGE}

    def _tensor(self, pixels: Pixels) -> Tensor:
        values = pixels.astype(np.float32, order="C") / np.iinfo(pixels.dtype).max
        if self.options.color == "y":
            values = rgb2ycbcr(values, y_only=True)[..., None]
        return self.input_range.normalize(img2tensor(values, bgr2rgb=False))


class SingleDataset(BaseDataset):
    """Inputs without ground truth. BasicSR's `SingleImageDataset` reads all as 8-bit colour."""

    def __init__(self, options: DatasetOptions, key: str, scale: int, channels: int) -> None:
        super().__init__(options.dataroot_lq, options, key, scale, channels)
        self._survey({name: self.reader.header(name) for name in self._listed_keys()})

    def __getitem__(self, index: int) -> dict[str, Any]:
        path = self.reader.locate(self.paths[index])
        pixels = self.reader.opaque(self.paths[index])
        lq = self._in_channels(self._stretched(pixels), path)
        return self._sample({"lq": lq}, {"lq_path": path})
