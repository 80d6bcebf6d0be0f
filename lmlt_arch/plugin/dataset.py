"""BasicSR's paired images, checked when the set is built instead of when a file is reached."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from basicsr.data.paired_image_dataset import PairedImageDataset
from basicsr.data.transforms import augment, paired_random_crop
from basicsr.utils import img2tensor, rgb2ycbcr
from torchvision.transforms.functional import normalize

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import some
from lmlt_arch.data.matching import mismatch
from lmlt_arch.data.stores import Database, Header, open_storage, read_index
from lmlt_arch.plugin.options.option_file import Options

# Truth pixels that the check decodes, spread evenly over a larger set: seconds of work.
TRAINING_TRIAL, VALIDATION_TRIAL = 100_000_000, 1_000_000_000
COMPARED_PAIRS, COMPARED_PIXELS = 48, 25_000_000  # whichever comes first


class CheckedPairs(PairedImageDataset):
    """Stands in for `PairedImageDataset`. `notes` tells what was left out or changed."""

    def __init__(
        self, opt: Options
    ) -> None:  # not the parent's, whose listing fails on stray files
        self.opt, self.scale, self.training = opt, opt["scale"], opt["phase"] == "train"
        self.truths, self.inputs = (
            open_storage(Path(opt[k])) for k in ("dataroot_gt", "dataroot_lq")
        )
        self.notes: list[str] = []
        sizes = {pair: self._truth_size(*pair) for pair in self._pair_up()}
        if self.training:
            sizes = self._large_enough(sizes)
        if alpha := [truth for (truth, _), size in sizes.items() if size.alpha]:
            self.notes.append(f"{some(alpha)}: any transparent parts are laid over white.")
        self.paths = list(sizes)
        self.shortest_side = min(min(size[:2]) for size in sizes.values())
        pixels = sum(size.height * size.width for size in sizes.values())
        self._try_decoding(pixels)
        self._compare_content(pixels)

    def _pair_up(self) -> list[tuple[str, str]]:
        truths, inputs = self.truths.keys(), self.inputs.keys()
        in_lmdb = isinstance(self.truths, Database)
        if in_lmdb != isinstance(self.inputs, Database):
            raise UserError(f"Of {self.truths.root} and {self.inputs.root}, only one is an LMDB.")
        if self.opt["meta_info_file"] and not in_lmdb:
            truths = list(read_index(Path(self.opt["meta_info_file"])))
        if not truths:
            raise UserError(f"There are no images in {self.truths.root}.")

        def stem(key: str) -> str:
            return key if in_lmdb else os.path.splitext(os.path.basename(key))[0]

        template = "{}" if in_lmdb else self.opt["filename_tmpl"]
        wanted = {truth: template.replace("{}", stem(truth)) for truth in truths}
        by_stem, present = {stem(key): key for key in inputs}, set(inputs)
        if lonely := [truth for truth in truths if wanted[truth] not in by_stem]:
            hint = "" if in_lmdb else f" filename_tmpl '{template}' asks for {wanted[lonely[0]]}.*"
            hint += f"; the folder starts with {inputs[0]}." if inputs and not in_lmdb else ""
            raise UserError(f"{self.inputs.root} has no input for {some(lonely)}.{hint}")
        same_kind = {truth: wanted[truth] + os.path.splitext(truth)[1] for truth in truths}
        return [
            (t, same_kind[t] if same_kind[t] in present else by_stem[wanted[t]]) for t in truths
        ]

    def _truth_size(self, truth: str, small: str) -> Header:
        """After trimming to the input's size times the scale."""
        big, little = self.truths.header(truth), self.inputs.header(small)
        if not self._matches(big, little):  # a header does not know of EXIF rotation
            big = Header(*self.truths.read(truth).pixels.shape[:2])
            little = Header(*self.inputs.read(small).pixels.shape[:2])
        if not self._matches(big, little):
            raise UserError(
                f"scale is {self.scale}, "
                f"but {self.truths.locate(truth)} is {big.width}x{big.height} "
                f"and its input {self.inputs.locate(small)} is {little.width}x{little.height}."
            )
        return Header(
            little.height * self.scale, little.width * self.scale, big.alpha or little.alpha
        )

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

    def _try_decoding(self, pixels: int) -> None:
        def decode(pair: tuple[str, str]) -> None:
            self.truths.read(pair[0])
            self.inputs.read(pair[1])

        budget = TRAINING_TRIAL if self.training else VALIDATION_TRIAL
        every = max(pixels // budget + 1, len(self) // 2000 if self.training else 1)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(decode, self.paths[::every]))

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
        gt, lq = self.truths.read(truth).rgb(), self.inputs.read(small).rgb()
        gt = gt[: lq.shape[0] * self.scale, : lq.shape[1] * self.scale]
        if self.training:  # crop before converting: a patch is a small part of its image
            gt, lq = paired_random_crop(gt, lq, self.opt["gt_size"], self.scale, paths["gt_path"])
        images = [
            image.astype(np.float32, order="C") / np.iinfo(image.dtype).max for image in (gt, lq)
        ]
        if self.training:
            images = augment(images, self.opt["use_hflip"], self.opt["use_rot"])
        if self.opt["color"] == "y":
            images = [rgb2ycbcr(image, y_only=True)[..., None] for image in images]
        gt, lq = img2tensor(images, bgr2rgb=False)
        if self.opt["mean"] or self.opt["std"]:
            gt, lq = (
                normalize(t, self.opt["mean"] or [0.0], self.opt["std"] or [1.0]) for t in (gt, lq)
            )
        return {"lq": lq, "gt": gt, **paths}
