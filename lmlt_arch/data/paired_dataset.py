"""BasicSR's paired images, checked when the set is built instead of when a file is reached."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from basicsr.data.paired_image_dataset import PairedImageDataset
from basicsr.data.transforms import paired_random_crop

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import first_few
from lmlt_arch.config.option_file import Options
from lmlt_arch.data.base_dataset import BaseDataset
from lmlt_arch.data.matching import ANOTHER_IMAGE, mismatch
from lmlt_arch.data.pairing import pair_up
from lmlt_arch.data.samples import in_channels
from lmlt_arch.data.stores import Database, Header, Storage, open_storage
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels

COMPARED_PAIRS, COMPARED_PIXELS = 48, 25_000_000  # whichever comes first


class PairedDataset(BaseDataset, PairedImageDataset):
    """Stands in for `PairedImageDataset`, whose listing fails on stray files."""

    def __init__(self, opt: Options, channels: int) -> None:
        super().__init__(opt, channels)
        self.inputs = open_storage(Path(opt["dataroot_lq"]))
        self.notes += self.inputs.passed_over() if self.inputs.root != self.gt_store.root else []
        sizes = {pair: self._gt_size(*pair) for pair in self._pair_up()}
        if self.training:
            sizes = self._large_enough(sizes)
        self.shortest_side = min(min(size[:2]) for size in sizes.values())
        pixels = self._survey(sizes)
        if not opt["allow_mismatched_pairs"]:
            self._compare_content(pixels)
        self.is_raw = self.gt_store.is_raw and self.inputs.is_raw
        if self.training and self.is_raw:
            self._draw_by_area(sizes)

    def _pair_up(self) -> list[tuple[str, str]]:
        if isinstance(self.gt_store, Database) != isinstance(self.inputs, Database):
            raise UserError(f"Of {self.gt_store.root} and {self.inputs.root}, only one is an LMDB.")
        gt_store = self._listed_keys()
        inputs = pair_up(self.gt_store, gt_store, self.inputs, self.opt["filename_tmpl"])
        return list(zip(gt_store, inputs, strict=True))

    def _gt_size(self, gt: str, small: str) -> Header:
        """After trimming to the input's size times the scale."""
        big, little = self.gt_store.header(gt), self.inputs.header(small)
        if not self._matches(big, little):  # a PNG's header does not know of EXIF rotation
            big = Header(*self.gt_store.read(gt).pixels.shape[:2])
            little = Header(*self.inputs.read(small).pixels.shape[:2])
        if not self._matches(big, little):
            raise UserError(
                f"scale is {self.scale}, "
                f"but {self.gt_store.locate(gt)} is {big.width}x{big.height} "
                f"and its input {self.inputs.locate(small)} is {little.width}x{little.height}."
            )
        height, width = little.height * self.scale, little.width * self.scale
        return Header(height, width, big.alpha or little.alpha, big.has_further_images)

    def _matches(self, big: Header, little: Header) -> bool:
        return (big.height // self.scale, big.width // self.scale) == little[:2]

    def _large_enough(self, sizes: dict[Any, Header]) -> dict[Any, Header]:
        patch = self.opt["gt_size"]
        kept = {pair: size for pair, size in sizes.items() if min(size[:2]) >= patch}
        if not kept:
            largest = max(min(size[:2]) for size in sizes.values())
            raise UserError(
                f"gt_size {patch} is larger than every image in {self.gt_store.root}. "
                f"The largest patch that fits one is {largest}."
            )
        if left_out := len(sizes) - len(kept):
            self.notes.append(
                f"{left_out:,} of {len(sizes):,} images are smaller than gt_size {patch} "
                "and left out."
            )
        return kept

    def _files(self, entry: tuple[str, str]) -> list[tuple[Storage, str]]:
        return [(self.gt_store, entry[0]), (self.inputs, entry[1])]

    def _compare_content(self, pixels: int) -> None:
        def compare(pair: tuple[str, str]) -> str | None:
            gt, small = (self._stretched(s.read(key).rgb()) for s, key in self._files(pair))
            fault = mismatch(gt, small, self.scale)
            return fault and f"{pair[1]} ({fault})"

        # At random: even steps could meet the same sub-image of every photo.
        count = min(COMPARED_PAIRS, COMPARED_PIXELS * len(self) // pixels + 1, len(self))
        sample = sorted(random.Random(0).sample(self.paths, count))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            faults = [fault for fault in pool.map(compare, sample) if fault]
        finding = (
            f"{len(faults)} of {count} sampled inputs in {self.inputs.root} do not match their "
            f"ground truth: {first_few(faults)}. Prepare both together, or if this is meant, set the "
            "data set's allow_mismatched_pairs to true."
        )
        if any(fault.endswith(f"({ANOTHER_IMAGE})") for fault in faults):
            raise UserError(finding)
        if faults:  # cameras' pairs are often a little apart
            self.notes.append(finding)

    def __getitem__(self, index: int) -> dict[str, Any]:
        gt_key, lq_key = self.paths[index]
        paths = {"gt_path": self.gt_store.locate(gt_key), "lq_path": self.inputs.locate(lq_key)}
        gt, lq = self.gt_store.opaque(gt_key), self.inputs.opaque(lq_key)
        images = [gt[: lq.shape[0] * self.scale, : lq.shape[1] * self.scale], lq]
        if self.training:  # crop before converting: a patch is a small part of its image
            crops = paired_random_crop(*images, self.opt["gt_size"], self.scale, paths["gt_path"])
            images = augmented(crops, self.opt["use_hflip"], self.opt["use_rot"])
        gt, lq = (
            in_channels(self._stretched(image), self.channels, path)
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
