"""What `upscale` writes: sizes, formats, tags and frames, and what it refuses before the work."""

import os
import re
import struct
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from helpers import BASICSR, gap, only_on_linux, photo, pixels_of, save_image, tree
from PIL import Image, ImageSequence
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import IFDRational
from samples import sample

import lmlt_arch
from lmlt_arch.images import writing_tiff
from lmlt_arch.images.reading import read_image
from lmlt_arch.upscaling import files, in_flight, photos
from lmlt_arch.upscaling.pixels import resized

PHOTO = photo(20, 28)
TAGGED = ["png", "jpg", "webp", "avif", "tif"]


@pytest.fixture
def upscales(monkeypatch):
    """The shape of each image that reached the network."""
    shapes = []
    real = in_flight.upscale_image

    def recording(model, pixels, *rest, **settings):
        shapes.append(pixels.shape)
        return real(model, pixels, *rest, **settings)

    monkeypatch.setattr(in_flight, "upscale_image", recording)
    return shapes


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ("--outscale 1.5", (42, 30)),
        ("--outscale 3", (84, 60)),
        ("--width 49", (49, 35)),
        ("--height 33", (46, 33)),
        ("--width 100 --height 30", (42, 30)),
    ],
)
def test_any_size(flags, size, weights, upscale):
    tifffile.imwrite("deep.tif", PHOTO * np.uint16(257))
    text = upscale(
        save_image(PHOTO, "in.png"), "deep.tif", "-o", "out", "--white-level", 65535, *flags.split()
    )
    assert ("plain resizing" in text) == (size[0] > 56)
    doubled = lmlt_arch.upscale("in.png", weights)
    expected = np.array(doubled.resize(size, Image.Resampling.LANCZOS))
    for name, white in (("in", 255), ("deep", 65535)):
        result = read_image(Path(f"out/{name}.png")).pixels
        assert np.abs(result / white * 255 - expected).mean() < (0.5 if white > 255 else 1e-9)


def test_resizing_in_bands_is_pillows_resizing():
    pixels = photo(700, 1100)
    expected = Image.fromarray(pixels).resize((830, 530), Image.Resampling.LANCZOS)
    assert np.array_equal(resized(pixels, (530, 830)), expected)


@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif", "gif", "bmp"])
def test_grey_of_16_bits_into_the_formats_of_8(suffix, upscale):
    tifffile.imwrite("in.tif", np.full((9, 9), 100 * 257, np.uint16))
    upscale("in.tif", "-o", f"out.{suffix}")
    assert gap(read_image(Path(f"out.{suffix}")).rgb()[9, 9].copy(), np.full(3, 100)) <= 1


def test_the_smallest_photo_weights_that_reach_the_size_are_used(basicsr):
    small = save_image(PHOTO, "small.png")
    large = save_image(photo(40, 56), "large.png")
    assert "_x2" in basicsr("upscale", small, "-o", "a", "--outscale", 1.5)
    assert "_x4" in basicsr("upscale", small, "-o", "b", "--outscale", 1.5, "--scale", 4)
    basicsr("upscale", small, large, "-o", "c", "--width", 112)
    for file, scale in ((small, 4), (large, 2)):
        expected = lmlt_arch.upscale(file, f"LMLT_Tiny_sharp_x{scale}")
        assert np.array_equal(pixels_of("c" / file), expected)


@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif"])
def test_quality_trades_size_for_error(suffix, upscale):
    upscale(save_image(photo(40, 40), "in.png"), "-o", "exact.png")
    results = []
    for quality in (20, 98):
        out = Path(f"{quality}.{suffix}")
        upscale("in.png", "-o", out, "--quality", quality)
        with Image.open(out) as image:
            assert image.format == Image.registered_extensions()[out.suffix]
        error = np.abs(pixels_of(out).astype(int) - pixels_of("exact.png")).mean()
        results.append((out.stat().st_size, error))
    assert results[0][0] < results[1][0] and results[0][1] > results[1][1]


def camera_photo(path):
    exif = Image.Exif()
    exif.update({Base.Make: "Maker", Base.Artist: "Zoë".encode(), Base.Orientation: 6})
    exif[IFD.Exif] = {
        Base.DateTimeOriginal: "2020:01:02 03:04:05",
        Base.ExposureTime: IFDRational(1, 250),
        Base.ExifImageWidth: 28,
        Base.ExifImageHeight: 20,
    }
    exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: (51.0, 30.0, 1.5)}
    return save_image(PHOTO, path, exif=exif, dpi=(300, 150))


def check_camera_tags(path, scale):
    with Image.open(path) as image:
        exif = image.getexif()
        capture = exif.get_ifd(IFD.Exif)
        assert image.size == (20 * scale, 28 * scale) and Base.Orientation not in exif
        assert (exif[Base.Make], exif[Base.Artist].encode("latin-1").decode()) == ("Maker", "Zoë")
        assert capture[Base.DateTimeOriginal] == "2020:01:02 03:04:05"
        assert capture[Base.ExposureTime] == IFDRational(1, 250)
        assert (capture[Base.ExifImageWidth], capture[Base.ExifImageHeight]) == image.size
        assert exif.get_ifd(IFD.GPSInfo)[GPS.GPSLatitude] == (51, 30, 1.5)
        in_exif = exif[Base.XResolution], exif[Base.YResolution]
        for dpi in (in_exif, image.info.get("dpi", in_exif)):
            assert tuple(map(float, dpi)) == pytest.approx((150 * scale, 300 * scale), abs=0.1)


@pytest.mark.parametrize("suffix", TAGGED)
def test_exif_and_print_size_are_kept_into_and_out_of_every_format(suffix, upscale):
    upscale(camera_photo("in.jpg"), "-o", f"once.{suffix}")
    check_camera_tags(f"once.{suffix}", 2)
    upscale(f"once.{suffix}", "-o", "twice.jpg", "--outscale", 1.5)
    check_camera_tags("twice.jpg", 3)

    upscale("in.jpg", "-o", f"bare.{suffix}", "--strip")
    content = Path(f"bare.{suffix}").read_bytes()
    with Image.open(f"bare.{suffix}") as image:
        assert image.size == (40, 56) and not image.getexif().get_ifd(IFD.GPSInfo)
        assert image.info.get("dpi", (1, 1)) == (1, 1)
    assert b"Maker" not in content and b"2020:" not in content


def test_a_bigtiff_keeps_its_exif(upscale, monkeypatch):
    monkeypatch.setattr(writing_tiff, "_CLASSIC_BYTES", 0)
    upscale(camera_photo("in.jpg"), "-o", "big.tif")
    with tifffile.TiffFile("big.tif") as tiff:
        capture = tiff.pages.first.tags["ExifTag"].value
        assert tiff.is_bigtiff and capture["DateTimeOriginal"] == "2020:01:02 03:04:05"


def test_exif_has_the_standards_types_and_outranks_a_default_resolution(upscale):
    exif = Image.Exif()
    exif.update({Base.XResolution: 180, Base.YResolution: 180, Base.ResolutionUnit: 2})
    exif[IFD.Exif] = {
        Base.ExposureBiasValue: IFDRational(1, 3),
        Base.SceneType: b"\1",
        Base.FocalPlaneXResolution: IFDRational(8001, 2),
    }
    upscale(save_image(PHOTO, "in.jpg", exif=exif, dpi=(72, 72)), "-o", "out.jpg")
    with Image.open("out.jpg") as image:
        assert image.info["dpi"] == (360, 360)
        content = image.info["exif"]
        capture = image.getexif().get_ifd(IFD.Exif)
    assert capture[Base.FocalPlaneXResolution] == 8001
    for tag, kind in zip(exif[IFD.Exif], (10, 7, 5), strict=True):
        assert struct.pack("<HHI", tag, kind, 1) in content


def test_corrupt_exif_never_costs_the_image(upscale):
    with Image.open(camera_photo("whole.jpg")) as image:
        whole = image.info["exif"]
    exif = Image.Exif()
    exif.update({Base.XResolution: 72, Base.YResolution: 72, Base.ResolutionUnit: 0})
    save_image(PHOTO, "in/no_unit.jpg", exif=exif)
    for seed in range(60):
        chance = np.random.default_rng(seed)
        corrupt = np.frombuffer(whole, np.uint8).copy()
        corrupt[chance.integers(14, len(whole), 4)] = chance.choice([0, 1, 2, 5, 7, 255], 4)
        save_image(PHOTO, f"in/{seed}.jpg", exif=corrupt.tobytes())
    for suffix in ("jpg", "tif"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert "Wrote 61 of 61" in upscale("in", "-o", "out", "--format", suffix)


def test_dates_of_heic_and_jfif_files(upscale):
    inputs = [sample(name) for name in ("phone.heic", "saved.jfif")]
    upscale(*inputs, "-o", "out", "--format", "auto", "--suffix", "_big")
    for name, dpi in (("phone_big.jpg", None), ("saved_big.jfif", 600)):
        with Image.open(f"out/{name}") as image:
            assert image.getexif()[Base.DateTime].startswith("2020:01:02")
            assert dpi is None or image.info["dpi"] == (dpi, dpi)
    assert "dropped its EXIF" in upscale(inputs[0], "-o", "a.bmp")


def test_into_a_folder_a_stack_stays_tiff_unless_a_format_is_given(upscale):
    Path("in").mkdir()
    tifffile.imwrite("in/stack.TIFF", np.stack([PHOTO[..., 0]] * 5), photometric="minisblack")
    tifffile.imwrite("in/single.tif", PHOTO)
    assert "dropped" not in upscale("in", "-o", "out")
    assert sorted(file.name for file in Path("out").iterdir()) == ["single.png", "stack.tif"]
    assert len(tifffile.imread("out/stack.tif")) == 5
    assert "Skipped 2" in upscale("in", "-o", "out", "--skip-existing")
    assert "dropped 4 of its 5 pages" in upscale("in", "-o", "asked", "--format", "png")


def test_a_stack_keeps_its_pages_and_its_scale(upscale):
    stack = sample("stack_of_5.tif")
    assert "dropped" not in upscale(stack, "-o", "out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        assert gap(tiff.asarray()[:, 16, 16], np.arange(5) * 10_000) < 600
        assert {(p.resolution, p.resolutionunit) for p in tiff.pages} == {((40_000, 40_000), 3)}
    assert "dropped 4 of its 5 pages" in upscale(stack, "-o", "out.png")
    with Image.open("out.png") as image:
        assert image.info["dpi"][0] == pytest.approx(40_000 * 2.54)


def test_each_page_of_a_scan_keeps_its_own_print_size(upscale):
    with tifffile.TiffWriter("in.tif") as tiff:
        tiff.write(PHOTO, resolution=(300, 300))
        tiff.write(photo(14, 14), resolution=(100, 100))
    for flags, expected in (([], [600, 400]), (["--strip"], [1, 1])):
        upscale("in.tif", "-o", "out.tif", "--width", 56, "--force", *flags)
        with tifffile.TiffFile("out.tif") as tiff:
            assert [page.resolution for page in tiff.pages] == [(x, x) for x in expected]


def test_a_micrographs_scale_holds_for_imagej_and_ome(upscale):
    volume = np.zeros((3, 2, 8, 8), np.uint16)
    about = {"axes": "ZCYX", "unit": "um", "spacing": 0.7}
    tifffile.imwrite("ij.tif", volume, imagej=True, resolution=(4, 4), metadata=about)
    about = {"axes": "ZCYX", "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}
    tifffile.imwrite("ome.tif", volume, ome=True, metadata=about)
    text = upscale("ij.tif", "ome.tif", "-o", "out", "--format", "tif")
    with tifffile.TiffFile("out/ij.tif") as tiff:
        assert tiff.series[0].shape == (3, 2, 16, 16) and tiff.pages.first.resolution == (8, 8)
        assert {key: tiff.imagej_metadata[key] for key in ("unit", "spacing")} == {
            "unit": "um",
            "spacing": 0.7,
        }
    with tifffile.TiffFile("out/ome.tif") as tiff:
        assert len(tiff.pages) == 6 and tiff.pages.first.get_resolution("micrometer") == (8, 8)
    assert "ome.tif: dropped its OME" in text
    upscale("ij.tif", "-o", "ij.jpg")
    with Image.open("ij.jpg") as image:
        assert image.getexif()[Base.XResolution] == 8 * 25_400


def frames_of(path):
    with Image.open(path) as image:
        loop = image.info.get("loop")
        frames = [
            (np.array(f.convert("RGBA")), f.info["duration"]) for f in ImageSequence.Iterator(image)
        ]
    return *zip(*frames, strict=True), loop


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "avif"])
def test_an_animation_keeps_its_frames_and_timing(suffix, upscale):
    upscale(sample("three_frames.gif"), "-o", f"once.{suffix}")
    upscale(f"once.{suffix}", "-o", "twice.gif")
    for name, side in ((f"once.{suffix}", 32), ("twice.gif", 64)):
        frames, durations, loop = frames_of(name)
        assert durations == (100, 200, 300) and not loop and len(frames[0]) == side
        assert gap(np.array(frames)[:, 16, 16, :3], 255 * np.eye(3)) < 12
    assert "dropped 2 of its 3 frames" in upscale("twice.gif", "-o", "still.jpg")


@pytest.mark.parametrize(
    ("suffix", "loops"), [("gif", (None, 2)), ("png", (1, 3)), ("webp", (1, 3))]
)
def test_a_moving_sprite_leaves_no_trail_and_plays_as_often(suffix, loops, upscale):
    sprites = [Image.new("RGBA", (24, 8)) for _ in range(3)]
    for index, sprite in enumerate(sprites):
        sprite.paste("orange", (8 * index, 0, 8 * index + 8, 8))
    for repeats, expected in zip((None, 2), loops, strict=True):
        timing = {"duration": 50, "disposal": 2, "loop": repeats}
        sprites[0].save("in.gif", save_all=True, append_images=sprites[1:], **timing)
        upscale("in.gif", "-o", f"out.{suffix}", "--force")
        frames, _, loop = frames_of(f"out.{suffix}")
        assert (
            np.array_equal(np.array(frames)[:, 8, 8::16, 3], 255 * np.eye(3)) and loop == expected
        )


def test_what_the_header_settles_is_refused_before_any_work(upscale, upscales):
    long = save_image(photo(2, 33_000), "long.png")
    clear = photo(8, 8, 4)
    opaque = save_image(np.dstack([PHOTO, np.full((20, 28), 255, np.uint8)]), "opaque.png")
    Path("file").touch()
    for words, cause in {
        f"{long} -o a.webp": "16,383 pixels a side",
        f"{long} -o a.jpg": "65,500 pixels a side",
        f"{long} -o a.avif": "32,768 pixels a side",
        f"{save_image(clear, 'clear.png')} -o a.jpg": "transparency",
        f"{opaque} -o a.heic": "is written as png, jpg",
        f"{opaque} -o a.jxl": "is written as png, jpg",
        f"{opaque} -o a.mp4": "is written as png, jpg",
        f"{opaque} -o file/a.png": "Cannot write to file",
        f"{opaque} -o a.png --quality 50": "--quality is for",
        f"{opaque} -o a.png --codec hevc": "--codec is for",
        f"{opaque} -o a.png --outscale 1e6": "past the limit",
    }.items():
        assert cause in upscale(*words.split(), status=1)
    assert not upscales and not list(Path().glob("a.*"))
    text = upscale(opaque, "clear.png", "-o", "out", "--format", "jpg", status=1)
    assert text.index("transparency") < text.index("%|") and upscales == [(20, 28, 4)]


@pytest.mark.parametrize("side", [6000, 65535])
def test_a_frame_that_outgrows_its_gif_is_refused(side, upscale):
    frames = [Image.new("RGB", (9, 7), colour) for colour in ("red", "blue")]
    frames[0].save("a.gif", save_all=True, append_images=frames[1:], duration=50)
    start, _, end = Path("a.gif").read_bytes().rpartition(struct.pack("<2H", 9, 7))
    Path("a.gif").write_bytes(start + struct.pack("<2H", side, side) + end)
    assert "limit" in upscale("a.gif", "-o", "out", status=1) and not tree("out")


@pytest.mark.parametrize("place", [["out"], ["in"], ["in", "--suffix", "_x2"]])
def test_a_half_finished_folder_goes_on(place, upscale, upscales):
    save_image(PHOTO, "in/a.jpg")
    upscale("in", "-o", *place)
    save_image(photo(9, 9), "in/b.jpg")
    text = upscale("in", "-o", *place, "--skip-existing")
    assert "Wrote 1 of 2" in text and "Skipped 1" in text
    assert "Wrote 0 of 2" in upscale("in", "-o", *place, "--skip-existing")
    assert upscales == [PHOTO.shape, (9, 9, 3)] and len(list(Path().rglob("*.png"))) == 2


@pytest.mark.parametrize(
    ("module", "step"),
    [(photos, "read_frames"), (in_flight, "upscale_image"), (files, "write_images")],
)
@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_a_lack_of_memory_loses_one_file(module, step, allocate, upscale, monkeypatch):
    calls = iter(range(3))
    real = getattr(module, step)

    def greedy(*arguments, **settings):
        allocate(2**55 if next(calls) == 1 else 1)
        return real(*arguments, **settings)

    monkeypatch.setattr(module, step, greedy)
    text = upscale(*(save_image(PHOTO, f"{name}.png") for name in "abc"), "-o", "out", status=1)
    assert "not enough memory to upscale b.png" in text
    assert set(tree("out")) == {Path("out/a.png"), Path("out/c.png")}


@only_on_linux("It needs a folder that even root cannot write to")
def test_a_folder_that_takes_no_files_is_refused_before_any_work(upscale, upscales):
    source = save_image(PHOTO, "a.png")
    text = upscale(source, "-o", "/proc/out", status=1)
    assert re.search("Cannot write to /proc/out: (No such file|Permission denied)", text)
    assert not upscales


def test_a_closed_pipe_loses_no_file(weights):
    inputs = [save_image(PHOTO, f"{name}.png") for name in "abc"]
    reader, writer = os.pipe()
    os.close(reader)
    command = [*BASICSR, "upscale", *inputs, "-o", "out", "--weights", weights]
    assert subprocess.call(command, stdout=writer, stderr=writer, timeout=120) == 0
    os.close(writer)
    assert len(tree("out")) == 3


def test_python_takes_a_path_or_a_tensor(weights):
    model = lmlt_arch.load(weights)
    expected = lmlt_arch.upscale(PHOTO, model)
    planes = torch.from_numpy(PHOTO).permute(2, 0, 1)
    for path in (save_image(PHOTO, "a.png"), "a.png"):
        assert np.array_equal(lmlt_arch.upscale(path, model), expected)
    assert np.array_equal(lmlt_arch.upscale(planes, model).permute(1, 2, 0), expected)
    batch = torch.stack([planes, planes.flip(1)]) / 255
    assert (
        gap(lmlt_arch.upscale(batch.requires_grad_(), model), model(batch.detach()).clamp(0, 1))
        < 1e-6
    )
    assert lmlt_arch.upscale(batch[0, :1].bfloat16(), model).dtype == torch.bfloat16
    for bad in (planes.permute(1, 2, 0), planes[0], planes.float(), planes.long()):
        with pytest.raises(ValueError, match="Expected"):
            lmlt_arch.upscale(bad, model)
    for name, lost in (
        ("three_frames.gif", "first image"),
        ("planar_lzw_16.tif", "8 of its bits"),
    ):
        with pytest.warns(UserWarning, match=lost):
            assert lmlt_arch.upscale(sample(name), model).size == (32, 32)
