"""BasicSR's paired images, checked when the set is built instead of when a file is reached."""

import math
import os
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from basicsr.data.paired_image_dataset import PairedImageDataset
from basicsr.data.transforms import paired_random_crop

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import some
from lmlt_arch.data.cutting import FIRST_ONLY, STEP
from lmlt_arch.data.matching import mismatch
from lmlt_arch.data.pairing import pair_up
from lmlt_arch.data.stores import Database, Header, open_storage, read_index
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.pictures import Pixels
from lmlt_arch.plugin.options.option_file import Options
from lmlt_arch.plugin.samples import DEPTH_KEY, as_tensor, in_channels

# Truth pixels that the check decodes, spread evenly over a larger set: seconds of work.
TRAINING_TRIAL, VALIDATION_TRIAL = 100_000_000, 1_000_000_000
COMPARED_PAIRS, COMPARED_PIXELS = 48, 25_000_000  # whichever comes first


class StoredSet:
    """What our data sets share. `notes` tells what was left out or changed."""

    as_integers = False  # whether a sample holds its pixels as stored: (H, W, C), 8 or 16 bits
    with_clean = False  # whether a damaged sample also holds the standard bicubic input
    shortest_side: int

    def __init__(self, opt: Options, channels: int) -> None:
        """Pictures are read as `channels`."""
        self.channels = channels
        self.opt, self.scale, self.training = opt, opt["scale"], opt["phase"] == "train"
        self.truths = open_storage(Path(opt["dataroot_gt"]))
        self.notes = self.truths.passed_over()

    def __len__(self) -> int:
        return len(self.paths)

    def _listed_truths(self) -> list[str]:
        if self.opt["meta_info_file"] and not isinstance(self.truths, Database):
            return list(read_index(Path(self.opt["meta_info_file"])))
        return self.truths.keys()

    def _survey(self, sizes: dict[Any, Header], truth_of: Callable[[Any], str]) -> int:
        """Takes these entries, decodes a sample of them, and returns their number of pixels."""
        if alpha := [truth_of(entry) for entry, size in sizes.items() if size.alpha]:
            self.notes.append(f"{some(alpha)}: any transparent parts are laid over white.")
        if more := [truth_of(entry) for entry, size in sizes.items() if size.more_than_a_picture]:
            self.notes.append(f"{FIRST_ONLY}: {some(more)}.")
        self.paths, self.images = list(sizes), len(sizes)
        areas = [size.height * size.width for size in sizes.values()]
        self.largest = areas.index(max(areas))
        budget = TRAINING_TRIAL if self.training else VALIDATION_TRIAL
        every = max(sum(areas) // budget + 1, len(self) // 2000 if self.training else 1)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(self._decode, self.paths[::every]))
        return sum(areas)

    def _decode(self, entry: Any) -> None:
        raise NotImplementedError

    def _draw_by_area(self, sizes: dict[Any, Header]) -> None:
        """As its sub-images would be, so that no photo's parts are drawn more often."""
        draws = {entry: math.ceil(h * w / STEP**2) for entry, (h, w, *_) in sizes.items()}
        self.paths = [entry for entry in sizes for _ in range(draws[entry])]

    def _sample(self, images: dict[str, Pixels], paths: dict[str, str]) -> dict[str, Any]:
        if self.as_integers:
            return {**images, **paths}
        tensors = {key: as_tensor(pixels, self.opt) for key, pixels in images.items()}
        return {**tensors, **paths, DEPTH_KEY: 8 * images["gt"].itemsize}


class CheckedPairs(StoredSet, PairedImageDataset):
    """Stands in for `PairedImageDataset`, whose listing fails on stray files."""

    def __init__(self, opt: Options, channels: int) -> None:
        super().__init__(opt, channels)
        self.inputs = open_storage(Path(opt["dataroot_lq"]))
        self.notes += self.inputs.passed_over() if self.inputs.root != self.truths.root else []
        sizes = {pair: self._truth_size(*pair) for pair in self._pair_up()}
        if self.training:
            sizes = self._large_enough(sizes)
        self.shortest_side = min(min(size[:2]) for size in sizes.values())
        self._compare_content(self._survey(sizes, lambda pair: pair[0]))
        self.is_raw = self.truths.is_raw and self.inputs.is_raw
        if self.training and self.is_raw:
            self._draw_by_area(sizes)

    def _pair_up(self) -> list[tuple[str, str]]:
        if isinstance(self.truths, Database) != isinstance(self.inputs, Database):
            raise UserError(f"Of {self.truths.root} and {self.inputs.root}, only one is an LMDB.")
        truths = self._listed_truths()
        inputs = pair_up(self.truths, truths, self.inputs, self.opt["filename_tmpl"])
        return list(zip(truths, inputs, strict=True))

    def _truth_size(self, truth: str, small: str) -> Header:
        """After trimming to the input's size times the scale."""
        big, little = self.truths.header(truth), self.inputs.header(small)
        if not self._matches(big, little):  # a PNG's header does not know of EXIF rotation
            big = Header(*self.truths.read(truth).pixels.shape[:2])
            little = Header(*self.inputs.read(small).pixels.shape[:2])
        if not self._matches(big, little):
            raise UserError(
                f"scale is {self.scale}, "
                f"but {self.truths.locate(truth)} is {big.width}x{big.height} "
                f"and its input {self.inputs.locate(small)} is {little.width}x{little.height}."
            )
        height, width = little.height * self.scale, little.width * self.scale
        return Header(height, width, big.alpha or little.alpha, big.more_than_a_picture)

    def _matches(self, big: Header, little: Header) -> bool:
        return (big.height // self.scale, big.width // self.scale) == little[:2]

    def _large_enough(self, sizes: dict[Any, Header]) -> dict[Any, Header]:
        patch = self.opt["gt_size"]
        kept = {pair: size for pair, size in sizes.items() if min(size[:2]) >= patch}
        if not kept:
            largest = max(min(size[:2]) for size in sizes.values())
            raise UserError(
                f"gt_size {patch} is larger than every image in {self.truths.root}. "
                f"The largest patch that fits one is {largest}."
            )
        if left_out := len(sizes) - len(kept):
            self.notes.append(
                f"{left_out:,} of {len(sizes):,} images are smaller than gt_size {patch} "
                "and left out."
            )
        return kept

    def _decode(self, pair: tuple[str, str]) -> None:
        for storage, key in zip((self.truths, self.inputs), pair, strict=True):
            in_channels(storage.read(key).opaque(), self.channels, storage.locate(key))

    def _compare_content(self, pixels: int) -> None:
        def compare(pair: tuple[str, str]) -> str | None:
            truth, small = self.truths.read(pair[0]).rgb(), self.inputs.read(pair[1]).rgb()
            fault = mismatch(truth, small, self.scale)
            return fault and f"{pair[1]} ({fault})"

        # At random: even steps could meet the same sub-image of every photo.
        count = min(COMPARED_PAIRS, COMPARED_PIXELS * len(self) // pixels + 1, len(self))
        sample = sorted(random.Random(0).sample(self.paths, count))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            faults = [fault for fault in pool.map(compare, sample) if fault]
        if faults:
            self.notes.append(
                f"{len(faults)} of {count} sampled inputs in {self.inputs.root} do not match "
                f"their truth: {some(faults)}. Prepare the truth and its inputs together."
            )

    def __getitem__(self, index: int) -> dict[str, Any]:
        truth, small = self.paths[index]
        paths = {"gt_path": self.truths.locate(truth), "lq_path": self.inputs.locate(small)}
        gt, lq = self.truths.opaque(truth), self.inputs.opaque(small)
        images = [gt[: lq.shape[0] * self.scale, : lq.shape[1] * self.scale], lq]
        if self.training:  # crop before converting: a patch is a small part of its image
            crops = paired_random_crop(*images, self.opt["gt_size"], self.scale, paths["gt_path"])
            images = augmented(crops, self.opt["use_hflip"], self.opt["use_rot"])
        gt, lq = (
            in_channels(image, self.channels, path)
            for image, path in zip(images, paths.values(), strict=True)
        )
        return self._sample({"lq": lq, "gt": gt}, paths)


def augmented(patches: list[Pixels], flips: bool, turns: bool) -> list[Pixels]:
    """The draws of BasicSR's `augment`, which would write into the map and leave a slow view."""
    mirror, upend, transpose = (on and random.random() < 0.5 for on in (flips, turns, turns))
    patches = [patch.astype(patch.dtype.newbyteorder("="), copy=False) for patch in patches]
    if mirror or upend:
        patches = [cv2.flip(patch, -1 if mirror and upend else int(mirror)) for patch in patches]
    return [np.atleast_3d(cv2.transpose(patch) if transpose else patch) for patch in patches]
