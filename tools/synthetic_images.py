"""Draws what photos lack: text and line art."""

import colorsys
import random
import string
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lmlt_arch.data.patterns import any_colour

SIDE = 512
OVERSAMPLING = 3  # Pillow does not smooth the edges of shapes
_FONT_FOLDER = Path(matplotlib.get_data_path(), "fonts", "ttf")
_FONTS = sorted(
    font
    for pattern in ("DejaVu*", "STIXGeneral*", "cmss10*", "cmb10*")
    for font in _FONT_FOLDER.glob(pattern)
    if "Display" not in font.name  # those hold only mathematical signs
)
_LETTERS = 4 * string.ascii_lowercase + string.ascii_uppercase + string.digits + ".,:-/()%&?"

Colour = tuple[int, ...]


def muted(lowest: float, highest: float) -> Colour:
    saturation = random.choice((0, random.random() / 3, random.random()))
    rgb = colorsys.hls_to_rgb(random.random(), random.uniform(lowest, highest), saturation)
    return tuple(round(255 * value) for value in rgb)


def ink_and_paper() -> tuple[Colour, Colour]:
    light = random.choice(((255, 255, 255), muted(0.7, 1)))
    dark = random.choice(((0, 0, 0), muted(0, 0.35)))
    coloured = [(any_colour(), paper) for paper in (light, dark, any_colour())]
    return random.choice([(dark, light), (dark, light), (light, dark), *coloured])


def text() -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE))
    draw = ImageDraw.Draw(image)
    top = 0
    while top < SIDE:
        size = round(24 * 5 ** random.random() ** 1.5)
        ink, paper = ink_and_paper()
        font = ImageFont.truetype(random.choice(_FONTS), size)
        draw.rectangle((0, top, SIDE, SIDE), paper)
        for _ in range(random.randint(1, 240 // size)):
            words = ("".join(random.choices(_LETTERS, k=random.randint(1, 9))) for _ in range(12))
            draw.text((random.uniform(-size, size), top), " ".join(words), ink, font)
            top += round(size * random.uniform(1.15, 1.5))
    return image


def line_art() -> Image.Image:
    side = SIDE * OVERSAMPLING
    colour = random.choice((any_colour, lambda: muted(0.3, 1)))
    image = Image.new("RGB", (side, side), colour())
    draw = ImageDraw.Draw(image)
    ink = muted(0, 0.25)
    for _ in range(random.randint(15, 60)):
        centre = complex(random.uniform(0, side), random.uniform(0, side))
        radius = side * random.uniform(0.03, 0.3)
        turns = np.linspace(0, 2j * np.pi, random.choice((4, 5, 5, 200, 200, 200)))
        bends = sum(random.gauss(0, 0.3 / abs(k)) * np.exp(k * turns) for k in (-3, -1, 2, 3))
        if len(turns) == 5 and random.random() < 0.6:  # an upright box, as in a screenshot
            path = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j, 1 + 1j])
            path = path.real + 1j * path.imag * random.uniform(0.1, 1)
        else:
            path = (np.exp(turns) + bends) * np.exp(2j * np.pi * random.random())
        points = [(point.real, point.imag) for point in centre + radius * path]
        filled = random.random() < 0.6
        if filled:
            draw.polygon(points, colour())
        if not filled or random.random() < 0.6:
            width = round(OVERSAMPLING * 1.5 * 6 ** random.random())
            draw.line(points, random.choice((ink, ink, colour())), width, joint="curve")
    return image.reduce(OVERSAMPLING)


def synthetic_images() -> Iterator[tuple[str, Image.Image]]:
    for kind, count in ((text, 80), (line_art, 50)):
        for index in range(count):
            yield f"{kind.__name__}_{index}", kind()
