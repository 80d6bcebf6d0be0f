"""Transparent art comes out as sharp as the same art on a background."""

import numpy as np
import pytest
from helpers import photo, upscaler
from PIL import Image, ImageDraw

import lmlt_arch
from lmlt_arch.upscaling.pixels import upscale_pixels
from lmlt_arch.weights.names import DRAWING, PHOTO, SHARP

DARK = (32, 32, 40)
BACKGROUNDS = [(255, 255, 255), DARK, (128, 128, 128), (255, 0, 0)]


def logo():
    image = Image.new("RGBA", (256, 96))
    ImageDraw.Draw(image).text((8, 10), "Logo 47", (0, 60, 120, 255), font_size=64)
    return image


def sticker():
    image = Image.new("RGBA", (768, 768))
    draw = ImageDraw.Draw(image)
    draw.ellipse((120, 120, 650, 650), (255, 205, 40), outline=(40, 20, 10), width=28)
    draw.arc((240, 240, 530, 530), 20, 160, (40, 20, 10), width=20)
    return image.reduce(4)


def quarter(image):
    """Lanczos leaves a faint ring around an outline, in arbitrary colours."""
    return np.array(image.resize([side // 4 for side in image.size], Image.Resampling.LANCZOS))


def flattened(pixels, background):
    cover = pixels[..., 3:] / 255
    return (pixels[..., :3] * cover + np.array(background) * (1 - cover)).round().astype(np.uint8)


def psnr(result, gt):
    return 10 * np.log10(255**2 / np.mean((result / 1 - gt) ** 2))


@pytest.mark.parametrize("name", [SHARP[4], PHOTO[4], DRAWING[4]])
@pytest.mark.parametrize("art", [logo, sticker])
def test_on_any_background_it_is_within_a_decibel_of_flattening_first(art, name):
    model = lmlt_arch.load(name)
    small = quarter(art())
    result = lmlt_arch.upscale(small, model)
    for background in BACKGROUNDS:
        gt = flattened(np.array(art()), background)
        first = upscale_pixels(model, flattened(small, background))
        assert psnr(flattened(result, background), gt) > psnr(first, gt) - 1, background


def test_the_colours_of_nearly_clear_pixels_make_no_specks():
    small = quarter(sticker())
    small[small[..., 3] < 16, :3] = 255
    shown = flattened(lmlt_arch.upscale(small), DARK)
    outside = np.hypot(*(np.indices(shown.shape[:2]) - 96)) > 69
    assert np.abs(shown[outside].astype(int) - DARK).max() <= 3


@pytest.mark.parametrize("white", [np.uint8(255), np.float32(1)])
@pytest.mark.parametrize("channels", [1, 3])
def test_even_alpha_stays_exactly_as_it_is(white, channels):
    """That goes for opaque, clear and a veil, even with weights that invent texture."""
    model = lmlt_arch.load(SHARP[2])
    chance = np.random.default_rng(channels)
    for _ in range(4):
        levels = chance.choice([0, 255, 255, chance.integers(1, 255)], chance.integers(1, 5, 2))
        alpha = levels.repeat(5, axis=0).repeat(5, axis=1)
        colour = photo(*alpha.shape).clip(70)[..., :channels]
        pixels = (np.dstack([colour, alpha]) * (white / 255)).astype(white.dtype)
        result = lmlt_arch.upscale(pixels, model)[..., -1]
        inner = result.reshape(len(levels), 10, -1, 10)[:, 2:-2, :, 2:-2]
        assert (inner == pixels[::5, None, ::5, None, -1]).all()


def test_a_thin_veil_keeps_its_colours():
    colour = photo(20, 24)
    veiled = np.dstack([colour, np.full((20, 24), 3, np.uint8)])
    assert np.array_equal(lmlt_arch.upscale(veiled)[..., :3], lmlt_arch.upscale(colour))


def test_a_network_of_scale_1_leaves_alpha_alone():
    network = upscaler(1)
    network.to_img[0].bias.add_(0.2)  # as one that brightens would
    pixels = photo(16, 16, 4)
    assert np.array_equal(upscale_pixels(network, pixels)[..., 3], pixels[..., 3])


def test_progress_rises_through_both_passes():
    told = []
    upscale_pixels(upscaler(), quarter(sticker()), progress=told.append)
    assert told == sorted(told) and 0.5 in told and told[-1] == 1


def test_measured_values_under_faint_alpha_are_kept():
    planes = photo(12, 12, 4).astype(np.uint16) * 200
    planes[..., 3] = 9
    planes[6, 6, 3] = 65535
    means = lmlt_arch.upscale(planes).reshape(12, 4, 12, 4, 4).mean((1, 3))
    assert np.abs(means - planes).max() <= 0.5
