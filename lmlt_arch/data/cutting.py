"""Turns one photo into its entries in the ground truth and in each set of inputs."""

import math
from dataclasses import dataclass
from pathlib import Path

from lmlt_arch.common.errors import UserError
from lmlt_arch.data.bicubic import downscale, trim
from lmlt_arch.data.layout import Form, gt_subfolder
from lmlt_arch.data.publishing import Converted
from lmlt_arch.data.writers import Entry
from lmlt_arch.images.depth import FULL_RANGE, at_white_level
from lmlt_arch.images.formats import MAX_PREPARED_PIXELS
from lmlt_arch.images.raster import Pixels, Raster
from lmlt_arch.images.reading import read_header, read_image

TILE = 480
STEP = 240
ROUNDED = "Rounded from 16 to 8 bits"
STRETCHED = "Stretched so that white, taken to be {}, fills the range"
CROPPED = "Cropped to a multiple of {}"
WHOLE = "No multiple of the scale and kept whole, so upstream loaders cannot train on them"
OVER_WHITE = "Laid over white, as parts were transparent"
NO_PROFILE = "Stored with their values as they are, and without their colour profile"
FIRST_ONLY = "Further frames, pages or bands are not used"


@dataclass(frozen=True)
class Conversion:
    """How a source image becomes the stored one."""

    keep_depth: bool = True  # else it becomes 8-bit RGB
    max_pixels: int = MAX_PREPARED_PIXELS
    white_level: int = FULL_RANGE  # 16-bit values are stretched from it
    crop: bool = True  # whether a folder's ground truth is cut to a multiple of every scale

    def apply(self, image: Raster) -> tuple[Pixels, list[str]]:
        """Returns the pixels to store, and notes on what was done to them."""
        notes = [OVER_WHITE] if image.transparent else []
        notes += [NO_PROFILE] if image.profile else []
        if image.white > 255 and self.white_level < FULL_RANGE:
            notes.append(STRETCHED.format(self.white_level))
        stretched = Raster(at_white_level(image.opaque(), self.white_level))
        if self.keep_depth:
            return stretched.pixels, notes
        return stretched.in_8_bits().rgb(), notes + ([ROUNDED] if image.white > 255 else [])


def convert(
    file: Path, name: str, places: dict[str, int], form: Form, conversion: Conversion
) -> Converted:
    """Returns a photo's entries. `places` gives the scale of each part of the set to write."""
    gt, notes = conversion.apply(read_image(file, max_pixels=conversion.max_pixels))
    notes += [FIRST_ONLY] if read_header(file).has_further_images else []
    scales = places.values()
    # One ground truth serves every scale, and upstream loaders need the exact ratio of sizes.
    multiple = math.lcm(*scales) if form.is_lmdb or conversion.crop else max(scales)
    if min(gt.shape[:2]) < multiple:
        raise UserError(f"Cannot use {file}: a side is under {multiple} pixels.")
    height, width = trim(gt, multiple).shape[:2]
    if form is Form.FOLDERS and any(side % scale for side in gt.shape[:2] for scale in scales):
        notes.append(CROPPED.format(multiple) if conversion.crop else WHOLE)
        gt = gt[:height, :width] if conversion.crop else gt
    boxes = [
        (*row, *column) for row in _spans(height, multiple) for column in _spans(width, multiple)
    ]

    def entries(place: str, s: int) -> list[Entry]:
        image = gt if s == 1 else downscale(gt, s)
        if form is Form.FOLDERS:
            return [Entry.png(name if place == gt_subfolder(False) else f"{name}x{s}", image)]
        if form is Form.RAW:
            return [Entry.raw(name, image[: height // s, : width // s])]
        return [
            Entry.png(f"{name}_s{i:03d}", image[top // s : bottom // s, left // s : right // s])
            for i, (top, bottom, left, right) in enumerate(boxes, 1)
        ]

    return {place: entries(place, s) for place, s in places.items()}, notes


def _spans(side: int, multiple: int) -> list[tuple[int, int]]:
    tile, step = (max(size - size % multiple, multiple) for size in (TILE, STEP))
    if side <= tile:
        return [(0, side)]
    return [(start, start + tile) for start in (*range(0, side - tile, step), side - tile)]
