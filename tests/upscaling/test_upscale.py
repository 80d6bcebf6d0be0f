import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch
from helpers import checkpoint, gap, photo, pixels_of, save_image, scrambled, tree
from PIL import Image, ImageCms, ImageOps

import lmlt_arch
from lmlt_arch.images.raster import Raster
from lmlt_arch.images.reading import read_image
from lmlt_arch.images.writing import encode_image, encode_png

PHOTO = photo(20, 28)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def test_a_folder_keeps_its_structure_in_every_format(upscale, weights):
    save_image(PHOTO, "in/a.PNG")
    save_image(PHOTO, "in/sub dir/写真 [1].Bmp")
    save_image(PHOTO, "in/sub dir/deep/v1.2.tiff")
    save_image(PHOTO, "in/w.webp", lossless=True)
    save_image(PHOTO, "in/j.JPEG", quality=100, subsampling=0)
    Path("in/notes.txt").write_text("no image")
    upscale("in", "-o", "out")
    names = ["a", "sub dir/写真 [1]", "sub dir/deep/v1.2", "w", "j"]
    assert set(tree("out")) == {Path(f"out/{name}.png") for name in names}
    images = torch.from_numpy(PHOTO).permute(2, 0, 1)[None] / 255
    expected = (lmlt_arch.load(weights)(images).clamp(0, 1) * 255).round()[0].permute(1, 2, 0)
    assert [gap(pixels_of(f"out/{name}.png").copy(), expected) for name in names[:-1]] == [0] * 4


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_channels_depth_and_profile_are_kept(channels, dtype, suffix, upscale):
    white = np.iinfo(dtype).max
    pixels = (np.atleast_3d(photo(20, 28, channels)) / 300 * white + 9).astype(dtype)
    file = Path(f"in.{suffix}")
    file.write_bytes(encode_image(Raster(pixels, PROFILE), file))
    assert np.array_equal(read_image(Path(f"in.{suffix}")).pixels, pixels)
    upscale(f"in.{suffix}", "-o", "out", "--format", suffix)
    result = read_image(Path(f"out/in.{suffix}"))
    assert (result.pixels.shape, result.pixels.dtype) == ((40, 56, channels), dtype)
    assert result.profile == PROFILE
    shrunk = result.pixels.reshape(20, 2, 28, 2, channels).mean((1, 3))
    assert np.abs(shrunk - pixels).mean() < 0.01 * white
    assert dtype == np.uint8 or (result.pixels % 257).any()


def test_16_bit_files_from_other_writers():
    deep = (PHOTO * np.uint16(250) + 3).astype(np.uint16)
    cv2.imwrite("cv.png", deep[..., ::-1])
    cv2.imwrite("lzw.tif", deep[..., ::-1])
    tifffile.imwrite("big-endian.tif", deep, byteorder=">")
    tifffile.imwrite(
        "planar.tif", deep.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    )
    for file in Path().iterdir():
        assert np.array_equal(read_image(file).pixels, deep), file


@pytest.mark.parametrize("suffix", ["jpg", "webp", "bmp"])
def test_other_output_formats(suffix, upscale):
    save_image(PHOTO, "in.png", icc_profile=PROFILE)
    upscale("in.png", "-o", "exact.png")
    upscale("in.png", "-o", f"out.{suffix}")
    result = read_image(Path(f"out.{suffix}"))
    assert np.abs(result.pixels.astype(int) - pixels_of("exact.png")).mean() < 6
    assert result.profile == (None if suffix == "bmp" else PROFILE)


def test_alpha_has_no_dark_fringe(upscale):
    logo = np.zeros((32, 32, 4), np.uint8)
    logo[8:24, 8:24] = (250, 200, 40, 255)
    upscale(save_image(logo, "logo.png"), "-o", "out")
    result = pixels_of("out/logo.png").astype(int)
    assert np.abs(result[result[..., 3] > 0][:, :3] - (250, 200, 40)).max() <= 3
    assert (result[0, 0, 3], result[32, 32, 3]) == (0, 255)
    assert "transparency" in upscale("logo.png", "-o", "logo.jpg", status=1)


def test_palette_and_cmyk_come_out_in_their_colours(upscale):
    flat = Image.new("RGB", (16, 16), (200, 60, 30))
    Path("in").mkdir()
    flat.quantize().save("in/palette.png")
    flat.convert("CMYK").save("in/press.jpg", quality=100)
    flat.convert("CMYK").save("in/inks.tif")
    flat.quantize().save("clear.png", transparency=0)
    upscale("in", "clear.png", "-o", "out")
    for name in ("palette", "press", "inks"):
        assert (
            np.abs(pixels_of(f"out/in/{name}.png")[16, 16].astype(int) - (200, 60, 30)).max() <= 3
        )
    assert pixels_of("out/clear.png")[..., 3].max() == 0


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_honoured(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    with Image.open(save_image(PHOTO, "a.png", exif=exif)) as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
    save_image(PHOTO, "a.jpg", exif=exif, quality=100, subsampling=0)
    save_image(PHOTO, "a.tif", exif=exif)
    deep = PHOTO * np.uint16(257)
    tifffile.imwrite("deep.tif", deep, extratags=[(0x0112, "H", 1, orientation)])
    png = encode_png(Raster(deep))
    data = b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))
    Path("deep.png").write_bytes(png[:33] + chunk + png[33:])
    for file in Path().iterdir():
        assert gap(read_image(file).in_8_bits().pixels.copy(), upright.copy()) <= 4, file


def test_bad_and_oversized_files_are_named_and_the_rest_go_on(upscale):
    good = save_image(PHOTO, "in/good.png").read_bytes()
    Path("in/cut.png").write_bytes(good[:200])
    Path("in/empty.jpg").touch()
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + good[24:29]
    Path("in/huge.png").write_bytes(
        good[:12] + header + struct.pack(">I", zlib.crc32(header)) + good[33:]
    )
    text = upscale("in", "-o", "out", status=1)
    assert "cut.png" in text and "empty.jpg" in text and "huge.png has 9000x9000" in text
    assert set(tree("out")) == {Path("out/good.png")}
    assert "--max-pixels" in upscale("in/good.png", "-o", "new", "--max-pixels", 500, status=1)


def test_hidden_folders_are_not_read_and_linked_ones_are(upscale):
    for name in ("in/a.png", "in/.thumbnails/a.png", "in/b/.ipynb_checkpoints/c.png", "far/d.png"):
        save_image(PHOTO, name)
    Path("in/linked").symlink_to("../far")
    Path("in/b/up").symlink_to("..")
    Path("in/results").symlink_to("../out")
    for _ in range(2):
        assert "in/b/up: the link loops" in upscale("in", "-o", "out", "--force")
        assert set(tree("out")) == {Path("out/a.png"), Path("out/linked/d.png")}


def test_one_call_from_python(weights, upscale):
    upscale(save_image(PHOTO, "in.png"), "-o", "out.png")
    expected = pixels_of("out.png")
    model = lmlt_arch.load(weights)
    assert np.array_equal(lmlt_arch.upscale(PHOTO, weights), expected)
    assert np.array_equal(lmlt_arch.upscale(Image.fromarray(PHOTO), model), expected)
    assert np.abs(lmlt_arch.upscale(PHOTO / 255, model) * 255 - expected).max() < 0.51
    assert lmlt_arch.upscale(PHOTO[::-1, :, 0], model).shape == (40, 56)
    assert lmlt_arch.upscale(Image.new("LA", (3, 2)), model).mode == "LA"
    for bad in (PHOTO.transpose(2, 0, 1), PHOTO.astype(int), PHOTO.astype(float), [1]):
        with pytest.raises(ValueError, match="Expected"):
            lmlt_arch.upscale(bad, model)


def test_the_self_ensemble_commutes_with_flips_and_turns():
    model = lmlt_arch.load(checkpoint(scrambled(lmlt_arch.LMLT(8, 1))))
    image = PHOTO / 255
    for ensemble in (False, True):
        straight = lmlt_arch.upscale(image, model, ensemble=ensemble)
        turned = lmlt_arch.upscale(np.rot90(image), model, ensemble=ensemble)
        assert (np.abs(np.rot90(straight) - turned).max() < 1e-5) == ensemble
