"""Measures our weights beside others, for the tables and the pictures of docs/weights.md.

A model is `bicubic`, a detail such as `0.5`, a name or checkpoint, or the .param file of an ncnn
model, which needs `pip install ncnn`. `reading` needs Tesseract.
"""

import argparse
import difflib
import io
import itertools
import statistics
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

import lmlt_arch
from lmlt_arch.data.bicubic import bicubic_upscale, pillow_resize, trim
from lmlt_arch.engine.timing import alternate
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.raster import Pixels
from lmlt_arch.metrics.lpips import calculate_lpips
from lmlt_arch.weights.names import PHOTO

Models = dict[str, Callable[[Pixels], Pixels]]


class Condition(NamedTuple):
    blur: float = 0  # in pixels of the input
    noise: float = 0  # in levels
    quality: int | None = None  # of JPEG
    kernel: Image.Resampling = Image.Resampling.BICUBIC


CONDITIONS = [Condition(), Condition(0, 0, 65), Condition(0.5, 0, 85), Condition(0.75, 5, 60)]
ALIASED = Condition(0, 0, 30, Image.Resampling.NEAREST)  # the fifth, for drawings
FRAMES = 6
FRAME_DEGRADATION = Condition(0, 4, 85)
ROUNDS = 31
LUMA = np.array([65.481, 128.553, 24.966]) / 255
# Real files that come with our dependencies, and the left and top of a crop of each.
CROPS = [
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg", 190, 165),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg", 372, 478),
    ("skimage", "data/rocket.jpg", 285, 125),
    ("skimage", "data/page.png", 130, 8),
]
# Held-out drawings, how each is degraded, and the left and top of a crop.
DRAWING_CROPS = [
    ("eileen_happy.png", Condition(0, 0, 40, Image.Resampling.NEAREST), 4, 4),
    ("concert1.png", Condition(0.5, 0, 50), 56, 105),
    ("sylvie_green_giggle.png", Condition(), 10, 0),
]
CROP = 72
PRINT = """Invoice 40718 was paid on 23 March, within the 14 days agreed.
The quick brown fox jumps over the lazy dog near Bridge Lane.
Mix 250 g of flour with 3 eggs, and bake for 45 minutes.
Please quote reference QX-5962 when you return this form.
Trains leave platform 8 at 06:17, 09:52 and 13:38 on weekdays.
Neither party may assign its rights without written consent."""
PRINT_FONTS = ("DejaVuSans", "DejaVuSerif", "STIXGeneral", "cmss10")  # of Matplotlib
PRINT_SIZES = (8, 10, 12)  # in pixels of the input


def under_ncnn(file: Path) -> Callable[[Pixels], Pixels]:
    import ncnn

    net = ncnn.Net()
    net.load_param(str(file))
    net.load_model(str(file.with_suffix(".bin")))

    def upscale(pixels: Pixels) -> Pixels:
        planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32) / 255
        extractor = net.create_extractor()
        extractor.input(net.input_names()[0], ncnn.Mat(planes))
        result = np.array(extractor.extract(net.output_names()[0])[1])
        return (result.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)

    return upscale


def model_for(word: str, scale: int) -> Callable[[Pixels], Pixels]:
    if word == "bicubic":
        return partial(bicubic_upscale, scale=scale)
    if word.endswith(".param"):
        return under_ncnn(Path(word))
    is_detail = word.replace(".", "").isdigit()
    model = lmlt_arch.load(PHOTO[scale], detail=float(word)) if is_detail else lmlt_arch.load(word)
    return lambda pixels: lmlt_arch.upscale(pixels, model)


def ground_truths(args: argparse.Namespace) -> Iterator[Pixels]:
    for file in sorted(args.images.iterdir()):
        yield trim(np.array(Image.open(file).convert("RGB")), args.scale)


def degraded(
    gt: Pixels,
    scale: int,
    chance: np.random.Generator,
    blur: float,
    noise: float,
    quality: int | None,
    kernel: Image.Resampling = Image.Resampling.BICUBIC,
) -> Pixels:
    """By OpenCV, NumPy and Pillow, and not by the data set that our weights were trained on."""
    size = (gt.shape[1] // scale, gt.shape[0] // scale)
    blurred = cv2.GaussianBlur(gt, (0, 0), blur * scale) if blur else gt
    pixels = pillow_resize(blurred, size, kernel)
    if noise:
        pixels = chance.normal(pixels, noise).round().clip(0, 255).astype(np.uint8)
    if quality:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=quality)
        pixels = np.array(Image.open(file))
    return pixels


def scores(models: Models, args: argparse.Namespace) -> None:
    """PSNR on Y / LPIPS under each condition, and then their means."""
    chance = np.random.default_rng(0)
    scale = args.scale
    conditions = [*CONDITIONS, ALIASED] if args.drawings else CONDITIONS
    inputs = [
        (gt, [degraded(gt, scale, chance, *condition) for condition in conditions])
        for gt in ground_truths(args)
    ]

    def both(result: Pixels, gt: Pixels) -> tuple[float, float]:
        error = (result.astype(float) - gt)[scale:-scale, scale:-scale] @ LUMA
        lpips = calculate_lpips(result[..., ::-1], gt[..., ::-1], backbone=args.backbone)
        return 10 * np.log10(255**2 / np.mean(error**2)), lpips

    for name, model in models.items():
        table = np.mean([[both(model(x), gt) for x in each] for gt, each in inputs], axis=0)
        cells = (f"{psnr:.2f} / {lpips:.3f}" for psnr, lpips in (*table, table.mean(0)))
        print(name, *cells, sep=" | ", flush=True)


def flicker(models: Models, args: argparse.Namespace) -> None:
    """How much the luma of a pixel varies among the noisy frames of a still scene, in levels."""
    for name, model in models.items():
        chance = np.random.default_rng(0)
        spreads = []
        for gt in ground_truths(args):
            frames = (degraded(gt, args.scale, chance, *FRAME_DEGRADATION) for _ in range(FRAMES))
            spread = np.std([model(x) @ LUMA for x in frames], axis=0, ddof=1)
            texture = cv2.GaussianBlur(np.abs(cv2.Laplacian(gt @ LUMA, cv2.CV_64F)), (0, 0), 4)
            spreads.append((spread.mean(), spread[texture <= np.percentile(texture, 25)].mean()))
        whole, smooth = np.mean(spreads, axis=0)
        print(f"{name}: {whole:.2f}, and {smooth:.2f} in the smoothest quarter", flush=True)


def reading(models: Models, args: argparse.Namespace) -> None:
    """The share of small print's characters that Tesseract reads, under each condition."""
    scale = args.scale
    pages = []
    for name, size in itertools.product(PRINT_FONTS, PRINT_SIZES):
        file = files("matplotlib") / f"mpl-data/fonts/ttf/{name}.ttf"
        page = Image.new("RGB", (36 * size * scale, 11 * size * scale), "white")
        font = ImageFont.truetype(str(file), size * scale)
        corner = (size * scale, size * scale)
        ImageDraw.Draw(page).text(corner, PRINT, "black", font, spacing=size * scale // 2)
        pages.append(np.array(page))

    def share_read(pixels: Pixels) -> float:
        png = cv2.imencode(".png", pixels)[1].tobytes()
        command = ["tesseract", "-", "-", "--psm", "6"]
        read = subprocess.run(command, input=png, capture_output=True, check=True).stdout.decode()
        wanted, found = (" ".join(text.split()) for text in (PRINT, read))
        return difflib.SequenceMatcher(None, wanted, found, autojunk=False).ratio()

    for name, model in models.items():
        chance = np.random.default_rng(0)
        shares = [
            np.mean([share_read(model(degraded(gt, scale, chance, *condition))) for gt in pages])
            for condition in (*CONDITIONS, ALIASED)
        ]
        cells = (f"{share:.1%}" for share in (*shares, np.mean(shares)))
        print(name, *cells, sep=" | ", flush=True)


def time(models: Models, args: argparse.Namespace) -> None:
    """For 320x180 pixels, and as a multiple of the first model's."""
    frame = pillow_resize(next(ground_truths(args)), (320, 180), Image.Resampling.BICUBIC)
    calls = {name: partial(model, frame) for name, model in models.items()}
    times = alternate(calls, ROUNDS, torch.device("cpu"))
    medians = [statistics.median(each) for each in times.values()]
    for name, seconds in zip(models, medians, strict=True):
        print(f"{name}: {1000 * seconds:.0f} ms, {seconds / medians[0]:.1f}")


def shown_inputs(args: argparse.Namespace) -> Iterator[tuple[Pixels, int, int]]:
    """Yields each input of a picture, with the left and top of its crop."""
    chance = np.random.default_rng(0)
    for name, condition, left, top in DRAWING_CROPS if args.drawings else ():
        gt = trim(np.array(Image.open(args.images / name)), args.scale)
        yield degraded(gt, args.scale, chance, *condition), left, top
    for package, file, left, top in CROPS[-1:] if args.drawings else CROPS:
        yield np.array(Image.open(str(files(package) / file)).convert("RGB")), left, top


def picture(models: Models, args: argparse.Namespace) -> None:
    """Writes photos.png or drawings.png, with a column for each model."""
    inputs = list(shown_inputs(args))
    side = CROP * args.scale
    heading = 30
    sheet = Image.new(
        "RGB", (len(models) * (side + 4), heading + len(inputs) * (side + 4)), "white"
    )
    for column, (name, model) in enumerate(models.items()):
        ImageDraw.Draw(sheet).text((column * (side + 4), 5), name, "black", font_size=17)
        for row, (pixels, left, top) in enumerate(inputs):
            crop = model(pixels)[top * args.scale :, left * args.scale :][:side, :side]
            sheet.paste(Image.fromarray(crop), (column * (side + 4), heading + row * (side + 4)))
    sheet.save("drawings.png" if args.drawings else "photos.png", optimize=True)


def main() -> None:
    parts = {part.__name__: part for part in (scores, flicker, reading, time, picture)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("models", nargs="+", metavar="[LABEL=]MODEL")
    parser.add_argument("--scale", type=int, choices=PHOTO, default=4)
    parser.add_argument("--images", type=Path, default=Path("datasets/benchmark/Set14/HR"))
    parser.add_argument(
        "--drawings", action="store_true", help="their conditions, and their picture"
    )
    parser.add_argument("--backbone", help="AlexNet's weights, if they cannot be downloaded")
    args = parser.parse_args()
    named = (word.split("=") for word in args.models)
    parts[args.part]({words[0]: model_for(words[-1], args.scale) for words in named}, args)


if __name__ == "__main__":
    main()
