"""Gathers the images that our photo weights are trained on: see docs/weights.md."""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from synthetic_images import SIDE, synthetic_images

from lmlt_arch.images.opencv import cv2

# Each source's files, and the most tiles to take from one file.
SOURCES = {
    "General100/*.png": 1,
    "T91/*.bmp": 1,
    "codec-corpus/CID22/**/*.png": 1,
    "codec-corpus/clic2025/*/*.png": 6,
    "gb82-image-set/png/*.png": 1,
    "gb82-image-set/sc-png/*.png": 3,
    "test_files/Unsplash/jpg_original/*.jpg": 4,
    "test_files/publicdomainvectors/png_24-bit/72dpi/*.png": 3,
    "test_files/wcDogg/png_24-bit_limited-palette/72dpi/*.png": 1,
    "budgie-backgrounds/backgrounds/*.jpg": 3,
    "oceanic-awesomewm-theme/wallpapers/orig-1.7-ratio/*.jpg": 3,
    "deepin-wallpapers/nonfree/unsplash.com/*.jpg": 3,
    "wallpapers/original/*.jpg": 3,
}
LONGEST_SIDE = 2560
GREY_SHARE = 0.05  # so that old photos gain no colour


def sharp_at_its_size(path: Path) -> Image.Image:
    """Reduces a large image, and any JPEG at least by half, which hides its noise and blocks."""
    opened = Image.open(path)
    white = Image.new("RGBA", opened.size, "white")
    image = Image.alpha_composite(white, opened.convert("RGBA")).convert("RGB")
    factor = max(max(image.size) / LONGEST_SIDE, 2 if opened.format == "JPEG" else 1)
    width, height = (round(side / factor) for side in image.size)
    return image.resize((width, height), Image.Resampling.LANCZOS)


def detail(tile: Image.Image) -> float:
    """The square root favours edges all over the tile above a few strong ones."""
    edges = cv2.Laplacian(np.asarray(tile.convert("L").reduce(2)), cv2.CV_32F)
    return float(np.sqrt(np.abs(edges)).mean())


def tiles_of(image: Image.Image) -> list[Image.Image]:
    """Returns tiles of at least `SIDE` pixels that cover the image, the most detailed first."""
    xs, ys = (np.linspace(0, side, max(side // SIDE, 1) + 1, dtype=int) for side in image.size)
    boxes = [
        (left, top, right, bottom)
        for top, bottom in zip(ys, ys[1:], strict=False)
        for left, right in zip(xs, xs[1:], strict=False)
    ]
    return sorted(map(image.crop, boxes), key=detail, reverse=True)


def gathered_images(sources: Path) -> Iterator[tuple[str, Image.Image]]:
    files = {pattern: sorted(sources.glob(pattern)) for pattern in SOURCES}
    missing = [pattern for pattern, found in files.items() if not found]
    if missing:
        raise SystemExit(f"{sources} lacks {', '.join(missing)}. See docs/weights.md.")
    for pattern, found in files.items():
        for path in found:
            for index, tile in enumerate(tiles_of(sharp_at_its_size(path))[: SOURCES[pattern]]):
                name = f"{pattern.partition('/')[0]}_{path.stem}_{index}"
                yield name, tile.convert("L") if random.random() < GREY_SHARE else tile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, help="the folder that holds the clones")
    parser.add_argument("out", type=Path, help="a new folder, for `basicsr prepare`")
    args = parser.parse_args()
    random.seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    for images in (gathered_images(args.sources), synthetic_images()):
        for name, image in images:
            image.convert("RGB").save(args.out / f"{name}.png", compress_level=1)
    print(f"{args.out} holds {len(list(args.out.iterdir())):,} images.")


if __name__ == "__main__":
    main()
