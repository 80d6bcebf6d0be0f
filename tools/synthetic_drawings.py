"""Writes SVG of what clip art lacks: cel shading with tapered lines, and pages of print."""

import colorsys
import html
import random
import re
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from synthetic_images import SIDE, Colour, ink_and_paper, muted

Curve = NDArray[np.complex128]  # points, as x + iy

_STEPS = np.linspace(0, 1, 40)
_WORDS = re.findall(r"[!-~]{1,12}", " ".join(topics.values()))  # Python's manual
_CJK = [chr(code) for code in (*range(0x3042, 0x3094), *range(0x4E00, 0x9FA0, 150))]
_FAMILIES = (
    *(
        f"{maker} {kind}"
        for maker in ("DejaVu", "Liberation", "Noto")
        for kind in ("Sans", "Serif")
    ),
    *("Liberation Sans", "Liberation Serif", "Liberation Mono", "DejaVu Sans Mono"),
)


def between(lowest: float, highest: float) -> float:
    """Draws evenly on a logarithmic scale."""
    return float(lowest * (highest / lowest) ** random.random())


def _css(colour: Colour) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour)


def _shade(colour: Colour, gain: float) -> Colour:
    hue, light, saturation = colorsys.rgb_to_hls(*(value / 255 for value in colour))
    light = light * gain if gain < 1 else 1 - (1 - light) / gain
    rgb = colorsys.hls_to_rgb((hue + random.gauss(0, 0.02)) % 1, light, saturation)
    return tuple(round(255 * value) for value in rgb)


def _svg(*elements: str) -> str:
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="{SIDE}" height="{SIDE}">'
    return f"{start}{''.join(elements)}</svg>"


def _polygon(points: Curve, attributes: str) -> str:
    pairs = " ".join(f"{point.real:.2f},{point.imag:.2f}" for point in points)
    return f'<polygon points="{pairs}" {attributes}/>'


def _anywhere() -> complex:
    return complex(random.uniform(0, SIDE), random.uniform(0, SIDE))


def _any_direction() -> complex:
    upright = random.random() < 0.15
    return complex(1j ** (random.randrange(4) if upright else 4 * random.random()))


def _arc(start: complex, span: complex, bend: float, wave: float = 0) -> Curve:
    aside = bend * _STEPS * (1 - _STEPS) + wave * np.sin(2 * np.pi * _STEPS)
    return start + span * (_STEPS + 1j * aside)


def _sides(curve: Curve, widths: NDArray[np.float64]) -> tuple[Curve, Curve]:
    tangent = np.gradient(curve)
    normal = 1j * tangent / (np.abs(tangent) + 1e-9)
    return curve + normal * widths / 2, curve - normal * widths / 2


def _ribbon(curve: Curve, widths: NDArray[np.float64]) -> Curve:
    left, right = _sides(curve, widths)
    return np.concatenate([left, right[::-1]])


def _blob(centre: complex, radius: float) -> Curve:
    turns = np.linspace(0, 2j * np.pi, random.choice((4, 5, 7, 120, 120, 120, 120)))
    roughness = random.choice((0, 0.15, 0.3))
    bends = sum(random.gauss(0, roughness / abs(k)) * np.exp(k * turns) for k in (-3, -1, 2, 3, 5))
    points = np.exp(turns) + bends
    squeezed = points.real + 1j * points.imag * random.uniform(0.4, 1)
    return centre + radius * squeezed * _any_direction()


class Cel:
    """One picture, in one hand: its lines share a width, an ink and a taper."""

    def __init__(self) -> None:
        self.elements: list[str] = []
        self.width = between(1.8, 9)
        self.ink_gain = random.choice((0, 0.1, 0.2, 0.35, 0.55))
        self.taper = random.choice((0, 0.4, 0.7, 1))
        self.uncoloured = random.random() < 0.15
        self.soft_share = random.choice((0, 0.3, 0.7))

    def _colour(self) -> Colour:
        if self.uncoloured:
            return (255, 255, 255)
        skin = colorsys.hls_to_rgb(random.uniform(0.02, 0.1), random.uniform(0.45, 0.93), 0.7)
        skin_levels = tuple(round(255 * value) for value in skin)
        return random.choice((skin_levels, muted(0.15, 0.6), muted(0.4, 0.9), muted(0.6, 1)))

    def _define(self, tag: str, attributes: str, content: str) -> str:
        name = f"d{len(self.elements)}"
        self.elements.append(f'<defs><{tag} id="{name}" {attributes}>{content}</{tag}></defs>')
        return f"url(#{name})"

    def _paint(self, colour: Colour) -> str:
        if self.uncoloured and random.random() < 0.15:
            return self._screentone()
        if self.uncoloured or random.random() >= self.soft_share:
            return _css(colour)
        ends = (colour, _shade(colour, between(0.6, 2)))
        stops = "".join(f'<stop offset="{i}" stop-color="{_css(c)}"/>' for i, c in enumerate(ends))
        return self._define("linearGradient", f'x2="{random.random()}" y2="1"', stops)

    def _screentone(self) -> str:
        pitch = random.randint(8, 24)
        radius = pitch * random.uniform(0.12, 0.4)
        dot = f'<circle cx="{pitch / 2}" cy="{pitch / 2}" r="{radius}"/>'
        tile = f'width="{pitch}" height="{pitch}"'
        placing = 'patternUnits="userSpaceOnUse" patternTransform="rotate(45)"'
        return self._define("pattern", f"{tile} {placing}", f'<rect {tile} fill="white"/>{dot}')

    def _line(self, curve: Curve, ink: Colour, attributes: str = "") -> None:
        along = np.linspace(0, 1, len(curve))
        swell = 1 + 0.25 * self.taper * np.sin(random.uniform(3, 12) * along + 6 * random.random())
        profile = np.sin(np.pi * along.clip(0.01, 0.99)) ** (0.6 * self.taper)
        widths = self.width * between(0.65, 1.4) * profile * swell
        self.elements.append(_polygon(_ribbon(curve, widths), f'fill="{_css(ink)}" {attributes}'))

    def _shadow(self, outline: Curve, colour: Colour, clip: str) -> None:
        """A darker or a lighter patch, with a hard edge or an airbrushed one."""
        radius = np.abs(outline - outline.mean()).mean() * random.uniform(0.3, 1.2)
        fill = f'fill="{_css(_shade(colour, random.choice((0.7, 0.8, 0.9, 0.95, 1.3, 2, 6))))}"'
        if random.random() < self.soft_share:
            blur = f'<feGaussianBlur stdDeviation="{between(2, 16)}"/>'
            region = 'x="-1" y="-1" width="3" height="3" color-interpolation-filters="sRGB"'
            fill += f' filter="{self._define("filter", region, blur)}"'
        patch = _polygon(_blob(random.choice(outline), radius), fill)
        self.elements.append(f"<g {clip}>{patch}</g>")

    def _region(self, outline: Curve, colour: Colour, folds: int = 0) -> None:
        ink = _shade(colour, self.ink_gain)
        self.elements.append(_polygon(outline, f'fill="{self._paint(colour)}"'))
        clip = f'clip-path="{self._define("clipPath", "", _polygon(outline, ""))}"'
        for _ in range(0 if self.uncoloured else random.randint(0, 1 + folds // 2)):
            self._shadow(outline, colour, clip)
        for _ in range(folds):
            span = between(15, 200) * _any_direction()
            self._line(_arc(random.choice(outline), span, random.gauss(0, 0.5)), ink, clip)
        if len(outline) > 10 and self.taper:
            middle = len(outline) // 2
            self._line(outline[: middle + 1], ink)
            self._line(outline[middle - 1 :], ink)
        elif random.random() < 0.9:
            stroke = f'stroke="{_css(ink)}" stroke-width="{self.width}" stroke-linejoin="round"'
            self.elements.append(_polygon(outline, f'fill="none" {stroke}'))

    def cloth(self) -> None:
        self._region(_blob(_anywhere(), between(25, 220)), self._colour(), random.randint(0, 7))

    def hair(self) -> None:
        root = _anywhere()
        span = between(70, 450) * _any_direction()
        colour = self._colour()
        bend = random.gauss(0, 0.5)
        thickness = between(12, 60)
        for _ in range(random.randint(3, 9)):
            root += 1j * span / abs(span) * thickness * random.uniform(0.2, 0.8)
            reach = span * between(0.6, 1.2) * np.exp(1j * random.gauss(0, 0.13))
            spine = _arc(root, reach, bend + random.gauss(0, 0.15), random.gauss(0, 0.02))
            widths = thickness * between(0.4, 1.2) * np.sin(np.pi * _STEPS**0.7).clip(0)
            self._region(_ribbon(spine, widths), colour)
            strand = _sides(spine, widths * random.uniform(-0.7, 0.7))[0][random.randrange(25) :]
            self._line(strand, _shade(colour, random.choice((self.ink_gain, 0.7, 2))))

    def eye(self) -> None:
        centre = _anywhere()
        radius = between(8, 45)
        colour = self._colour()
        self._region(_blob(centre, 1.5 * radius), (255, 255, 255))
        self._region(_blob(centre, radius), colour, 2)
        self._region(_blob(centre, radius / 2), _shade(colour, 0.3))
        glint = _blob(centre + radius / 2 * _any_direction(), radius / 4)
        self.elements.append(_polygon(glint, 'fill="white"'))
        lid = _arc(centre - radius * (1.8 + 0.2j), 3.6 * radius, -random.uniform(0.6, 1.2))
        lashes = _ribbon(lid, radius / 3 * np.sin(np.pi * _STEPS))
        self.elements.append(_polygon(lashes, f'fill="{_css(_shade(colour, 0.15))}"'))

    def hatching(self) -> None:
        start = _anywhere()
        span = between(20, 400) * _any_direction()
        gap = 1j * span / abs(span) * (self.width + between(4, 30))
        ink = _shade(self._colour(), self.ink_gain)
        bend = random.choice((0, random.gauss(0, 0.3)))
        for index in range(random.randint(1, 7)):
            self._line(_arc(start + index * gap, span * between(0.85, 1.15), bend), ink)


def cel() -> str:
    """Its background is transparent."""
    picture = Cel()
    parts = (picture.cloth, picture.hair, picture.eye, picture.hatching)
    for part in random.choices(parts, (5, 2.5, 1.5, 1), k=random.randint(22, 48)):
        part()
    return _svg(*picture.elements)


def page() -> str:
    """Paragraphs, upright as on a screen or askew as in a scan. Some have a frame or a rule."""
    elements = []
    top = -SIDE / 8
    while top < 1.2 * SIDE:
        size = between(26, 76)
        ink, paper = map(_css, ink_and_paper())
        frame = random.choice(("", f'stroke="{ink}" stroke-width="{random.choice((2, 4, 4, 8))}"'))
        box = f'x="{-SIDE}" y="{top:.0f}" width="{3 * SIDE}" height="{2 * SIDE}"'
        elements.append(f'<rect {box} fill="{paper}" {frame}/>')
        japanese = random.random() < 0.12
        family = f"Noto {random.choice(('Sans', 'Serif'))} CJK JP"
        font = (
            f'font-family="{family if japanese else random.choice(_FAMILIES)}" font-size="{size}" '
            f'font-weight="{random.choice((400, 400, 400, 700))}" '
            f'font-style="{"italic" if random.random() < 0.12 else "normal"}"'
        )
        for _ in range(random.randint(2, 8)):
            top += size * random.uniform(1.1, 1.4)
            words = random.choices(_WORDS, k=14)
            words[random.randrange(6)] = f"{between(1, 1e5):,.{random.randrange(3)}f}"
            line = "".join(random.choices(_CJK, k=30)) if japanese else " ".join(words)
            line = html.escape(line.upper() if random.random() < 0.12 else line)
            place = f'x="{-random.uniform(0, 60)}" y="{top}"'
            elements.append(f'<text {place} fill="{ink}" {font}>{line}</text>')
        top += size / 2
    skew = random.choice((0, random.gauss(0, 2)))
    return _svg(f'<g transform="rotate({skew})">', *elements, "</g>")
