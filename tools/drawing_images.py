"""Gathers the images that our drawing weights are trained and scored on: see docs/weights.md."""

import argparse
import io
import random
import subprocess
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageChops, ImageFilter
from synthetic_drawings import between, cel, page
from synthetic_images import SIDE, muted
from training_images import detail, sharp_at_its_size, tiles_of

from lmlt_arch.data.patterns import any_colour

CLIP_ART = "debian/usr/share/openclipart/svg"
# The most files to take from each category. The large ones hold many near copies.
CATEGORIES = {"shapes": 20, "computer": 200, "signs_and_symbols": 200, "special": 30}
COMICS = "peppercarrot_ep*_translation/gfx_*P0[1-9].png"
# Other files, and the most tiles to take from each.
OTHERS = {
    "gb82-image-set/png/*.png": 1,
    "gb82-image-set/sc-png/*.png": 3,
    "test_files/publicdomainvectors/png_24-bit/72dpi/*.png": 4,
}
COLLAGES = 1200
CELS = 1100
PAGES = 350
GREY_SHARE = 0.06

_GAMES = "debian/usr/share/games/renpy"
HELD_OUT = (
    f"{_GAMES}/the_question/game/images/sylvie blue smile.png",
    f"{_GAMES}/the_question/game/images/sylvie green giggle.png",
    f"{_GAMES}/the_question/game/images/bg lecturehall.jpg",
    f"{_GAMES}/demo/game/images/eileen happy.png",
    f"{_GAMES}/demo/game/images/lucy mad.png",
    f"{_GAMES}/demo/game/images/logo base.png",
    f"{_GAMES}/demo/game/images/concert1.png",
    "peppercarrot_ep22_translation/gfx_Pepper-and-Carrot_by-David-Revoy_E22P02.png",
)
HELD_OUT_EPISODE = "ep22"
HELD_OUT_CATEGORY = "buildings"
HELD_OUT_CLIP_ART = 4

Named = Iterator[tuple[str, Image.Image]]


def rendered(svg: bytes, side: int = SIDE) -> Image.Image:
    command = ["rsvg-convert", "--keep-aspect-ratio", "-w", str(side), "-h", str(side)]
    png = subprocess.run(command, input=svg, capture_output=True, check=True).stdout
    return Image.open(io.BytesIO(png)).convert("RGBA")


def clip_art(folder: Path, side: int | None = None) -> Iterator[Image.Image]:
    """Skips the files that embed a bitmap, which would be blurred, and those that are broken."""
    files = sorted(file for file in folder.rglob("*.svg") if not file.is_symlink())
    for file in random.sample(files, min(CATEGORIES.get(folder.name, len(files)), len(files))):
        svg = file.read_bytes()
        if b"<image" in svg:
            continue
        try:
            image = rendered(svg, side or round(between(260, 1000)))
        except subprocess.CalledProcessError:
            continue
        yield image.crop(image.getbbox())


def gradient(first: tuple[int, ...], second: tuple[int, ...]) -> Image.Image:
    ramp = Image.linear_gradient("L").resize((2 * SIDE, 2 * SIDE), Image.Resampling.BILINEAR)
    ramp = ramp.rotate(360 * random.random(), Image.Resampling.BILINEAR)
    ramp = ramp.crop((SIDE // 2, SIDE // 2, 3 * SIDE // 2, 3 * SIDE // 2))
    start, end = (Image.new("RGB", ramp.size, colour) for colour in (first, second))
    return Image.composite(start, end, ramp)


def background(paintings: list[Image.Image]) -> Image.Image:
    """Flat, a gradient, or a painting, which may be out of focus as in animation."""
    kind = random.random()
    if kind < 0.35:
        colour = random.choice(("white", any_colour(), muted(0.1, 1)))
        return Image.new("RGB", (SIDE, SIDE), colour)
    if kind < 0.55:
        return gradient(muted(0.1, 1), muted(0.3, 1))
    painting = random.choice(paintings).crop((0, 0, SIDE, SIDE))
    return painting.filter(ImageFilter.GaussianBlur(random.choice((0, 0, between(2, 8)))))


def collage(canvas: Image.Image, pieces: list[Image.Image]) -> Image.Image:
    for piece in pieces:
        left, top = (round(SIDE * random.uniform(0.1, 0.9) - side / 2) for side in piece.size)
        canvas.paste(piece, (left, top), piece)
    return canvas


def found(sources: Path, pattern: str) -> list[Path]:
    files = sorted(sources.glob(pattern))
    if not files:
        raise SystemExit(f"{sources} lacks {pattern}. See docs/weights.md.")
    return files


def training_images(sources: Path) -> Named:
    paintings = []
    for file in found(sources, COMICS):
        comic = sharp_at_its_size(file)
        if HELD_OUT_EPISODE not in file.parent.name and min(comic.size) >= SIDE:
            paintings += tiles_of(comic)
    yield from ((f"comic_{index}", tile) for index, tile in enumerate(paintings))
    for pattern, most in OTHERS.items():
        for file in found(sources, pattern):
            for index, tile in enumerate(tiles_of(sharp_at_its_size(file))[:most]):
                yield f"{file.stem}_{index}", tile

    folders = [each for each in found(sources, f"{CLIP_ART}/*") if each.name != HELD_OUT_CATEGORY]
    pieces = [piece for folder in folders for piece in clip_art(folder)]
    for index in range(COLLAGES):
        tries = (collage(background(paintings), random.sample(pieces, 5)) for _ in range(2))
        yield f"clip_art_{index}", max(tries, key=detail)
    for index in range(CELS):
        figures = rendered(cel().encode())
        canvas = background(paintings)
        canvas.paste(figures, mask=figures)
        yield f"cel_{index}", canvas
    for index in range(PAGES):
        sheet = rendered(page().encode()).convert("RGB")
        light = gradient(muted(0.6, 1), (255, 255, 255))  # uneven, as in a scan
        yield f"page_{index}", ImageChops.multiply(sheet, light) if index % 3 == 0 else sheet


def on_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)


def held_out_images(sources: Path) -> Named:
    """The games are not trained on, and neither are this episode and this category."""
    for pattern in HELD_OUT:
        (file,) = found(sources, pattern)
        yield (
            file.stem.replace(" ", "_").rpartition("Revoy_")[2],
            tiles_of(sharp_at_its_size(file))[0],
        )
    buildings = map(on_white, clip_art(sources / CLIP_ART / HELD_OUT_CATEGORY, SIDE))
    large = [image for image in buildings if min(image.size) >= SIDE // 2]
    for index, image in enumerate(random.sample(large, HELD_OUT_CLIP_ART)):
        yield f"building_{index}", image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, help="the folder that holds the clones")
    parser.add_argument("part", choices=("training", "held_out"))
    parser.add_argument("out", type=Path, help="a new folder")
    args = parser.parse_args()
    random.seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    training = args.part == "training"
    for name, image in (training_images if training else held_out_images)(args.sources):
        if training and random.random() < GREY_SHARE:
            image = image.convert("L")
        image.convert("RGB").save(args.out / f"{name}.png", compress_level=1)
    print(f"{args.out} holds {len(list(args.out.iterdir())):,} images.")


if __name__ == "__main__":
    main()
