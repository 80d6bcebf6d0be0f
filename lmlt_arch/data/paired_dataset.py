"""Replaces BasicSR's `PairedImageDataset`, which meets a bad file only when it reaches it."""

import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from basicsr.data.transforms import paired_random_crop

from lmlt_arch.common.errors import UserError, error_context, first_few
from lmlt_arch.config.schema import DatasetOptions
from lmlt_arch.data.augmentation import flip_and_rotate
from lmlt_arch.data.base_dataset import BaseDataset
from lmlt_arch.data.naming import Templates, pair_up, unpaired_notes
from lmlt_arch.data.readers import Header, LmdbReader, Reader, open_reader
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels

# The check of the pairs stops at whichever of these two it reaches first.
COMPARED_PAIRS = 48
COMPARED_PIXELS = 25_000_000

SIDE = 192  # of the part of a pair that is compared, in input pixels
REACH = 6  # the largest shift that is tried, in input pixels
FLAT = 0.03  # a standard deviation, of 1
ALIKE = 0.7  # a correlation
BETTER = 3  # times less unexplained variance
ANOTHER_IMAGE = "another image"


class PairedDataset(BaseDataset):
    """Each entry is the key of a ground-truth image and the key of its input."""

    fault: str | None = None  # of its pairs, with which its scores are marked

    def __init__(self, options: DatasetOptions, key: str, scale: int, channels: int) -> None:
        super().__init__(options.dataroot_gt, options, key, scale, channels)
        gt_reader = self.reader
        lq_reader = open_reader(Path(options.dataroot_lq or ""))
        self.lq_reader = lq_reader
        self.is_raw = gt_reader.is_raw and lq_reader.is_raw
        self.notes += lq_reader.skipped_notes() if lq_reader.root != gt_reader.root else []
        if isinstance(gt_reader, LmdbReader) != isinstance(lq_reader, LmdbReader):
            raise UserError(f"Of {gt_reader.root} and {lq_reader.root}, only one is an LMDB.")
        keys = self._listed_keys()
        listed = options.meta_info_file
        templates = Templates(options.filename_tmpl_gt, options.filename_tmpl)
        with error_context(f"Of the images that {listed} lists") if listed else nullcontext():
            pairs = pair_up(gt_reader, keys, lq_reader, templates, scale)
        self.notes += unpaired_notes(keys, pairs)
        sizes = {pair: self._gt_size(*pair) for pair in pairs.items()}
        sizes = self._large_enough(sizes) if self.training else sizes
        self._survey(sizes)
        if not (options.allow_mismatched_pairs and self.training):
            self._compare_content()
        if self.training and self.is_raw:
            self._draw_by_area(sizes)

    def _gt_size(self, gt_key: str, lq_key: str) -> Header:
        """Returns the ground truth's size once it is trimmed to the input's times the scale."""
        gt = self.reader.header(gt_key)
        lq = self.lq_reader.header(lq_key)
        scale = self.scale
        if (gt.height // scale, gt.width // scale) != lq[:2]:  # a header misses EXIF's rotation
            gt = Header(*self.reader.read(gt_key).pixels.shape[:2])
            lq = Header(*self.lq_reader.read(lq_key).pixels.shape[:2])
        if (gt.height // scale, gt.width // scale) != lq[:2]:
            raise UserError(
                f"scale is {scale}, but {self.reader.locate(gt_key)} is {gt.width}x{gt.height} "
                f"and its input {self.lq_reader.locate(lq_key)} is {lq.width}x{lq.height}."
            )
        return gt._replace(
            height=lq.height * scale, width=lq.width * scale, alpha=gt.alpha or lq.alpha
        )

    def _large_enough(self, sizes: dict[Any, Header]) -> dict[Any, Header]:
        patch = self.options.gt_size or 0
        kept = {pair: size for pair, size in sizes.items() if min(size[:2]) >= patch}
        if not kept:
            raise UserError(
                f"gt_size {patch} is larger than every image in {self.reader.root}. The largest "
                f"patch that fits one is {max(min(size[:2]) for size in sizes.values())}."
            )
        left_out = len(sizes) - len(kept)
        if left_out:
            counts = f"{left_out:,} of {len(sizes):,}"
            self.notes.append(f"{counts} images are smaller than gt_size {patch} and left out.")
        return kept

    def _files(self, entry: tuple[str, str]) -> list[tuple[Reader, str]]:
        return [(self.reader, entry[0]), (self.lq_reader, entry[1])]

    def _compare_content(self) -> None:
        def compare(pair: tuple[str, str]) -> str | None:
            gt, lq = (self._stretched(reader.read(key).rgb()) for reader, key in self._files(pair))
            fault = mismatch(gt, lq, self.scale)
            return fault and f"{pair[1]} ({fault})"

        # The sample is random, since even steps could meet the same sub-image of every photo.
        count = min(COMPARED_PAIRS, COMPARED_PIXELS * len(self) // self.pixels + 1, len(self))
        sample = sorted(random.Random(0).sample(self.paths, count))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            faults = [fault for fault in pool.map(compare, sample) if fault]
        finding = (
            f"{len(faults)} of {count} sampled inputs in {self.lq_reader.root} do not match their "
            f"ground truth: {first_few(faults)}. Prepare both together, or align them with "
            "`basicsr prepare --register`. If this is meant, set "
            "the data set's allow_mismatched_pairs to true."
        )
        shows_others = any(fault.endswith(f"({ANOTHER_IMAGE})") for fault in faults)
        if faults:
            self.fault = "mismatched pairs" if shows_others else "shifted pairs"
        if self.options.allow_mismatched_pairs:
            return
        if shows_others:
            raise UserError(finding)
        if faults:  # the two images of a camera's pair are often shifted a little
            self.notes.append(finding)

    def __getitem__(self, index: int) -> dict[str, Any]:
        gt_key, lq_key = self.paths[index]
        paths = {"gt_path": self.reader.locate(gt_key), "lq_path": self.lq_reader.locate(lq_key)}
        gt = self.reader.opaque(gt_key)
        lq = self.lq_reader.opaque(lq_key)
        gt = gt[: lq.shape[0] * self.scale, : lq.shape[1] * self.scale]
        if self.training:  # crop before converting, since a patch is a small part of its image
            crops = paired_random_crop(gt, lq, self.options.gt_size, self.scale, paths["gt_path"])
            gt, lq = flip_and_rotate(crops, self.options.use_hflip, self.options.use_rot)
        gt = self._in_channels(self._stretched(gt), paths["gt_path"])
        lq = self._in_channels(self._stretched(lq), paths["lq_path"])
        return self._sample({"lq": lq, "gt": gt}, paths)


def mismatch(gt: Pixels, lq: Pixels, scale: int) -> str | None:
    """Returns how two RGB images differ, or None if they make a pair.

    An input may be blurred, noisy or brighter, and a flat pair tells nothing. So only two things
    count: a shift that fits far better than none, and images that no shift makes alike.
    """
    h, w = (min(side, SIDE) for side in lq.shape[:2])
    reach = min(REACH, min(h, w) // 4)
    top = (lq.shape[0] - h) // 2
    left = (lq.shape[1] - w) // 2
    inner = _grey(lq[top : top + h, left : left + w])
    big = _grey(gt[top * scale : (top + h) * scale, left * scale : (left + w) * scale])
    # Smoothing both leaves little of noise, and of the difference between ways to shrink.
    inner = cv2.GaussianBlur(inner, (0, 0), 1)[reach : h - reach, reach : w - reach]
    big = cv2.GaussianBlur(cv2.blur(big, (scale, scale), anchor=(0, 0)), (0, 0), scale)
    if reach < 2 or big[::scale, ::scale][reach:-reach, reach:-reach].std() < FLAT:
        return None

    # The correlation at each shift, in ground-truth pixels.
    fits = np.empty(((2 * reach + 1) * scale,) * 2)
    for y, x in itertools.product(range(scale), repeat=2):
        reduced = big[y::scale, x::scale]
        fits[y::scale, x::scale] = cv2.matchTemplate(reduced, inner, cv2.TM_CCOEFF_NORMED)
    unshifted = fits[reach * scale, reach * scale]
    best = fits.max()
    if best < ALIKE or inner.std() < FLAT / 20:
        return ANOTHER_IMAGE
    if 1 - unshifted > BETTER * (1 - best) + 2e-4:
        down, across = np.subtract(np.unravel_index(fits.argmax(), fits.shape), reach * scale)
        return f"shifted by about {np.hypot(down, across):.0f} px"
    return None


def _grey(pixels: Pixels) -> Pixels:
    return pixels.mean(2, dtype=np.float32) / np.float32(np.iinfo(pixels.dtype).max)
