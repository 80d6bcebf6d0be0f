"""Files as people have them, made by other writers than ours, against their right values."""

import io
import shutil
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from helpers import gap, need_imagecodecs_2026, photo, pixels_of, save_image, train_file, tree
from PIL import Image, ImageCms, ImageOps
from samples import sample

from lmlt_arch.images.colour import profile_of_png
from lmlt_arch.images.reading import read_frames, read_header, read_image

PHOTO = photo(20, 28)
RED = (200, 40, 40)
LEFT_AND_RIGHT = {
    "white_is_zero_16.tif": [[65535]] * 2,
    "fourth_band_16.tif": [[65535, 0, 0]] * 2,
    "grey_12.tif": [[round(2048 / 4095 * 65535)]] * 2,
    "planar_lzw_16.tif": [[0, 65535, 0]] * 2,
    "grey_colour_key_16.png": [[65535, 0], [32768, 65535]],
    **dict.fromkeys(("phone.heic", "web.avif", "saved.jfif"), [list(RED)] * 2),
}


@pytest.mark.parametrize("name", LEFT_AND_RIGHT)
def test_the_files_that_people_brought(name, upscale):
    file = sample(name)
    expected = np.array(LEFT_AND_RIGHT[name])
    assert read_image(file).pixels[0, [0, -1]].tolist() == expected.tolist()
    text = upscale(file, "-o", "out.png")
    assert ("dropped 1 band" in text) == name.startswith("fourth")
    result = read_image(Path("out.png"))
    assert np.abs(result.pixels[8, -4] - expected[1]).max() < 0.01 * result.white


def test_a_mixed_folder_is_read_whole_and_the_rest_is_named(upscale, basicsr):
    save_image(PHOTO, "in/plain.jpg")
    save_image(PHOTO, "in/odd.JPE", format="JPEG")
    for name in ("saved.jfif", "three_frames.gif", "web.avif", "phone.heic"):
        shutil.copy(sample(name), "in")
    for name in ("notes.txt", "raw.cr2", ".DS_Store"):
        Path("in", name).write_text("no image")
    upscaled = upscale("in", "-o", "out")
    prepared = basicsr("prepare", "in", "--out", "set", "--scale", 2)
    assert "Wrote 6 of 6" in upscaled and len(tree("out")) == 6 and len(tree("set/HR")) == 6
    assert "not used: in/three_frames.gif" in prepared
    assert pixels_of("set/HR/phone.png")[9, 9].tolist() == list(RED)
    section = {"name": "Mine", "type": "DamagedPhotoDataset", "dataroot_gt": "in", "gt_size": 16}
    section["damage"] = {"preset": "photo"}
    loader = {"batch_size_per_gpu": 2, "num_worker_per_gpu": 0, "io_backend": {"type": "disk"}}
    file = train_file(Path("set"), steps=2, datasets__train=section | loader)
    trained = basicsr("train", "-opt", file)
    assert "not used: three_frames.gif" in trained
    for text in (upscaled, prepared, trained):
        assert "Skipped 2 files" in text and "in/notes.txt, in/raw.cr2." in text

    for words in (["upscale", "-o", "named"], ["prepare", "--out", "named"]):
        assert "Cannot read in/raw.cr2" in basicsr.refuses(*words, "in/raw.cr2", "in/plain.jpg")
    assert Path("named/plain.png").exists() and Path("named/HR/plain.png").exists()


@pytest.mark.parametrize("seed", range(40))
def test_tiffs_of_any_layout(seed):
    chance = np.random.default_rng(seed)
    bits = int(chance.choice([4, 8, 10, 12, 14, 16, 16, 8]))
    if bits % 8:
        need_imagecodecs_2026()
    colours = int(chance.choice([1, 3]))
    extras = [[], ["unassalpha"], ["unspecified"], ["unspecified", "unassalpha"]][seed % 4]
    shape = (*chance.integers(5, 40, 2), colours + len(extras))
    values = chance.integers(0, 2**bits, shape).astype(np.uint8 if bits <= 8 else np.uint16)
    inverted = colours == 1 and chance.random() < 0.5
    planar = chance.random() < 0.5
    settings = {"byteorder": "<" if bits % 8 else str(chance.choice(["<", ">"]))}
    if bits % 8 == 0:
        settings["compression"] = str(chance.choice(["lzw", "zstd", "zlib", "packbits", "lzma"]))
        settings["tile"] = (16, 16) if chance.random() < 0.5 else None
    if shape[2] > 1:
        settings["planarconfig"] = "separate" if planar else "contig"
    tifffile.imwrite(
        "a.tif",
        (np.moveaxis(values, 2, 0) if planar else values).squeeze(),
        photometric="miniswhite" if inverted else "minisblack" if colours == 1 else "rgb",
        **{"extrasamples": extras, "bitspersample": bits, "bigtiff": seed % 3 == 0} | settings,
    )
    expected = values[..., [*range(colours), *([-1] if "unassalpha" in extras else [])]] / (
        2**bits - 1
    )
    expected[..., 0] = 1 - expected[..., 0] if inverted else expected[..., 0]
    image = read_image(Path("a.tif"))
    assert gap(image.pixels / image.white, expected) <= 0.51 / image.white
    assert bool(read_header(Path("a.tif")).unread) == ("unspecified" in extras)


def test_tiffs_that_are_not_grey_or_rgb():
    image = Image.fromarray(PHOTO)
    image.quantize().save("palette.tif", compression="tiff_lzw")
    image.convert("1").save("fax.tif", compression="group4")
    image.convert("YCbCr").save("jpeg.tif", compression="jpeg", quality=100)
    image.save("rgb_jpeg.tif", compression="jpeg", quality=100)
    for file in Path().iterdir():
        with Image.open(file) as expected:
            assert gap(read_image(file).rgb().copy(), np.array(expected.convert("RGB"))) <= 1
    tifffile.imwrite("float.tif", PHOTO[..., 0].astype(np.float32))
    tifffile.imwrite("signed.tif", PHOTO[..., 0].astype(np.int16))
    for name in ("float.tif", "signed.tif"):
        with pytest.raises(ValueError, match=f"{name}.*floating-point and signed"):
            read_header(Path(name))


def test_a_tiff_whose_pages_loop_ends():
    tifffile.imwrite("a.tif", np.zeros((2, 8, 8), np.uint8))
    with tifffile.TiffFile("a.tif") as tiff:
        link = tiff.pages.next_page_offset
        first = tiff.pages.first.offset
    content = bytearray(Path("a.tif").read_bytes())
    struct.pack_into("<I", content, link, first)
    Path("a.tif").write_bytes(content)
    assert read_header(Path("a.tif")).frames == 2


def png_of(row, bits, colour_type, key):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBxxx", 2, 1, bits, colour_type))
    body = chunk(b"tRNS", key) + chunk(b"IDAT", zlib.compress(b"\0" + row)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + header + body


@pytest.mark.parametrize(
    ("row", "bits", "colour_type", "key", "visible"),
    [
        (bytes([0b10_000000]), 1, 0, b"\0\1", [0]),
        (bytes([0b01_10_0000]), 2, 0, b"\0\1", [170]),
        (bytes([0x59]), 4, 0, b"\0\5", [153]),
        (bytes([7, 9]), 8, 0, b"\0\7", [9]),
        (bytes([1, 2, 1, 3]), 16, 0, b"\1\2", [259]),
        (bytes([1, 2, 3, 1, 2, 4]), 8, 2, b"\0\1\0\2\0\3", [1, 2, 4]),
        (bytes([1, 2] * 5 + [1, 3]), 16, 2, b"\1\2" * 3, [258, 258, 259]),
    ],
)
def test_a_colour_key_at_every_depth(row, bits, colour_type, key, visible):
    image = read_image(png_of(row, bits, colour_type, key))
    assert image.pixels[0, 0, -1] == 0
    assert image.pixels[0, 1].tolist() == [*visible, image.white]


def heic_of(pixels, **settings):
    mode = ("RGB", "RGBA")[pixels.shape[2] - 3] + (";16" if pixels.itemsize > 1 else "")
    heif = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    file = io.BytesIO()
    heif.save(file, quality=-1, chroma=444, **settings)
    return file.getvalue()


def test_heic_and_avif_keep_ten_bits_and_opaque_stays_opaque():
    ten = np.dstack([PHOTO * np.uint16(4) + 1, np.full((20, 28), 1023, np.uint16)])
    ten[:4, :, 3] = 0
    for content in (heic_of(ten << 6), imagecodecs.avif_encode(ten, level=100, bitspersample=10)):
        pixels = read_image(bytes(content)).pixels
        assert gap(pixels / 65535, ten / 1023) < 2.5 / 1023 and pixels[9, 9, 3] == 65535


@pytest.mark.parametrize("orientation", [2, 3, 6, 7])
def test_heic_and_avif_are_turned_once(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    with Image.open(save_image(PHOTO, "a.png", exif=exif)) as image:
        expected = np.array(ImageOps.exif_transpose(image))
    Path("a.heic").write_bytes(heic_of(PHOTO, exif=exif.tobytes()))
    save_image(PHOTO, "a.avif", exif=exif, quality=100, subsampling="4:4:4")
    for file in map(Path, ("a.heic", "a.avif")):
        header = read_header(file)
        assert gap(read_image(file).pixels.copy(), expected) <= 4
        assert (header.height, header.width) == expected.shape[:2]


def test_colours_that_are_named_by_code_are_kept_or_refused():
    need_imagecodecs_2026()

    def both(primaries, transfer):
        avif = imagecodecs.avif_encode(PHOTO, level=90, primaries=primaries, transfer=transfer)
        codes = {"color_primaries": primaries, "transfer_characteristics": transfer}
        return bytes(avif), heic_of(PHOTO, **codes)

    for content in both(9, 16):
        with pytest.raises(ValueError, match=r"HDR \(PQ\)"):
            read_image(content, "a")
    for content in both(12, 13):  # Display P3, where sRGB's red is (234, 51, 35)
        profile = io.BytesIO(read_image(content).profile)
        red = Image.new("RGB", (1, 1), "red")
        seen = ImageCms.profileToProfile(red, ImageCms.createProfile("sRGB"), profile)
        assert gap(np.array(seen)[0, 0], np.array([234, 51, 35])) <= 1
    assert [read_image(content).profile for content in both(1, 13)] == [None, None]


@pytest.mark.parametrize("code", [4, 7, 8, 9, 11, 12, 22])
def test_primaries_that_are_named_by_code_are_those_of_libheif(code):
    content = heic_of(PHOTO, color_primaries=12, transfer_characteristics=13)
    content = content.replace(b"nclx\0\x0c", b"nclx\0" + bytes([code]))  # x265 refuses some
    stated = pillow_heif.open_heif(content).info["nclx_profile"]
    assert stated["color_primaries"] == code
    points = [(name, axis) for name in ("white", "red", "green", "blue") for axis in "xy"]
    theirs = tuple(stated[f"color_primary_{name}_{axis}"] for name, axis in points)
    profiles = read_image(content).profile, profile_of_png({"chromaticity": theirs}, False)
    ours, expected = (ImageCms.getOpenProfile(io.BytesIO(each)).profile for each in profiles)
    for name in ("red_colorant", "green_colorant", "blue_colorant"):
        assert getattr(ours, name)[0] == pytest.approx(getattr(expected, name)[0], abs=1e-3)


def test_previews_are_not_frames():
    image = Image.fromarray(PHOTO)
    image.save("camera.jpg", "MPO", save_all=True, append_images=[image.reduce(2)])
    with tifffile.TiffWriter("scan.tif") as tiff:
        tiff.write(PHOTO[::4, ::4], subfiletype=1)
        tiff.write(PHOTO)
    for file in Path().iterdir():
        assert [frame.pixels.shape for frame in read_frames(file, 10**6)] == [PHOTO.shape]


@pytest.mark.parametrize("suffix", ["heic", "avif", "gif", "tif", "jfif", "webp", "png"])
def test_a_file_that_is_cut_short_is_never_read_as_whole(suffix):
    pixels = photo(64, 64)
    file = Path(f"a.{suffix}")
    whole = heic_of(pixels) if suffix == "heic" else save_image(pixels, file).read_bytes()
    for kept in (0, 9, 40, len(whole) // 2, len(whole) * 9 // 10):
        file.write_bytes(whole[:kept])
        with pytest.raises(ValueError, match=f"Cannot read {file}"):
            read_image(file)
