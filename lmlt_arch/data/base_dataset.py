"""What our data sets share: listing their images, surveying them, and making samples."""

import hashlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import first_few
from lmlt_arch.config.option_file import Options
from lmlt_arch.data.cutting import FIRST_ONLY, STEP
from lmlt_arch.data.lists import listed_keys
from lmlt_arch.data.samples import DEPTH_KEY, WHITE_KEY, as_tensor, in_channels
from lmlt_arch.data.stores import Header, Storage, open_storage
from lmlt_arch.images.depth import FULL_RANGE, OVERSHOOT, at_white_level, white_level_for
from lmlt_arch.images.raster import Pixels

# Truth pixels that the check decodes, spread evenly over a larger set: seconds of work.
DECODED_FOR_TRAINING, DECODED_FOR_VALIDATION = 100_000_000, 1_000_000_000
HASHED_ENTRIES = 16


class BaseDataset:
    """The base of our data sets. Its `notes` tell what was left out or changed."""

    as_integers = False  # whether a sample holds its pixels as stored: (H, W, C), 8 or 16 bits
    with_clean = False  # whether a damaged sample also holds the standard bicubic input
    shortest_side: int
    white_level: int | None = None  # of its 16-bit images, if it has any
    fingerprint: str  # of its images, wherever they lie

    def __init__(self, opt: Options, channels: int, root: str = "dataroot_gt") -> None:
        """Images are read as `channels`. `root` names the storage that decides which there are."""
        self.channels = channels
        self.opt, self.scale, self.training = opt, opt["scale"], opt["phase"] == "train"
        self.gt_store = open_storage(Path(opt[root]))
        self.notes = self.gt_store.passed_over()

    def __len__(self) -> int:
        return len(self.paths)

    def _listed_keys(self) -> list[str]:
        listed = self.opt["meta_info_file"]
        return listed_keys(self.gt_store.root, Path(listed)) if listed else self.gt_store.keys()

    def _files(self, entry: Any) -> list[tuple[Storage, str]]:
        """Where an entry's images are, with the ground truth first."""
        return [(self.gt_store, entry)]

    def _survey(self, sizes: dict[Any, Header]) -> int:
        """Takes these entries, decodes a sample of them, and returns their number of pixels."""
        named = {self._files(entry)[0][1]: size for entry, size in sizes.items()}
        if alpha := [key for key, size in named.items() if size.alpha]:
            self.notes.append(f"{first_few(alpha)}: any transparent parts are laid over white.")
        if more := [key for key, size in named.items() if size.has_further_images]:
            self.notes.append(f"{FIRST_ONLY}: {first_few(more)}.")
        self.paths, self.images = list(sizes), len(sizes)
        areas = [size.height * size.width for size in sizes.values()]
        self.largest = areas.index(max(areas))
        budget = DECODED_FOR_TRAINING if self.training else DECODED_FOR_VALIDATION
        every = max(sum(areas) // budget + 1, len(self) // 2000 if self.training else 1)
        self._find_white_level(every)
        hashed = hashlib.sha256(repr([(key, size[:2]) for key, size in named.items()]).encode())
        for entry in self.paths[:: math.ceil(len(self) / HASHED_ENTRIES)]:
            for storage, key in self._files(entry):
                hashed.update(storage.content(key))
        self.fingerprint = hashed.hexdigest()[:16]
        return sum(areas)

    def _find_white_level(self, every: int) -> None:
        """Decodes a sample, and all images only if those may be brighter than it."""
        stated, brightest = self.opt["white_level"], self._brightest(self.paths[::every])
        if brightest is None:
            return
        if every > 1 and not stated and white_level_for(brightest) < FULL_RANGE:
            brightest = self._brightest(self.paths) or brightest
        if stated and brightest > stated:
            raise UserError(
                f"white_level is {stated}, but {self.opt['name']} has values of {brightest:.0f}."
            )
        self.white_level = stated or white_level_for(brightest)
        if not stated and self.white_level < FULL_RANGE:
            self.notes.append(
                f"Its values end at {brightest:.0f}, so {self.white_level} is taken for white. "
                "If that is wrong, set its white_level."
            )

    def _brightest(self, entries: list[Any]) -> float | None:
        """The highest value in their 16-bit images, or None if they have none."""

        def peaks(entry: Any) -> list[float]:
            found = []
            for (storage, key), excess in zip(self._files(entry), (1, OVERSHOOT), strict=False):
                pixels = in_channels(storage.read(key).opaque(), self.channels, storage.locate(key))
                found += [pixels.max() / excess] if pixels.itemsize > 1 else []
            return found

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return max((peak for found in pool.map(peaks, entries) for peak in found), default=None)

    def _stretched(self, pixels: Pixels) -> Pixels:
        return at_white_level(pixels, self.white_level or FULL_RANGE)

    def _draw_by_area(self, sizes: dict[Any, Header]) -> None:
        """As its sub-images would be, so that no photo's parts are drawn more often."""
        draws = {entry: math.ceil(h * w / STEP**2) for entry, (h, w, *_) in sizes.items()}
        self.paths = [entry for entry in sizes for _ in range(draws[entry])]

    def _sample(self, images: dict[str, Pixels], paths: dict[str, str]) -> dict[str, Any]:
        if self.as_integers:
            return {**images, **paths}
        tensors = {key: as_tensor(pixels, self.opt) for key, pixels in images.items()}
        depth = 8 * images.get("gt", images["lq"]).itemsize
        return {**tensors, **paths, DEPTH_KEY: depth, WHITE_KEY: self.white_level or FULL_RANGE}
