"""What a file states about its colours and its rights is kept, and any loss is named."""

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from helpers import gap, need_imagecodecs_2026, photo, pixels_of, save_image
from PIL import Image, ImageCms, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import IFD, Base
from samples import sample, with_png_chunk

from lmlt_arch.images.reading import read_image, read_tags

FORMATS = ["png", "jpg", "webp", "avif", "tif", "bmp", "gif"]
RED = np.full((12, 12, 3), (180, 90, 60), np.uint8)


def shown(path):
    """In sRGB, as a viewer with colour management shows it."""
    with Image.open(path) as image:
        image = image.convert("L" if image.mode == "L" else "RGB")
        profile = image.info.get("icc_profile")
        if profile:
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
        return np.asarray(image.convert("RGB"), float)


def encoded(linear):
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def png_with(pixels, **chunks):
    png = save_image(pixels, "in.png").read_bytes()
    for kind, data in chunks.items():
        png = with_png_chunk(png, kind, data)
    Path("in.png").write_bytes(png)
    return "in.png"


def heif_with(suffix, primaries, transfer, **settings):
    if suffix == "avif":
        need_imagecodecs_2026()
        content = imagecodecs.avif_encode(RED, 100, primaries=primaries, transfer=transfer)
        Path("in.avif").write_bytes(content)
    else:
        colours = {"color_primaries": primaries, "transfer_characteristics": transfer}
        pillow_heif.from_pillow(Image.fromarray(RED)).save("in.heic", **colours, **settings)
    return f"in.{suffix}"


def adobe_rgb(suffix):
    exif = Image.Exif()
    exif[IFD.Exif] = {Base.ColorSpace: 65535, IFD.Interop: {1: "R03"}}
    return save_image(RED, f"in.{suffix}", exif=exif, quality=100, subsampling=0)


# The matrices to linear sRGB.
FROM_P3 = [[1.2249, -0.2247, 0], [-0.0420, 1.0419, 0], [-0.0197, -0.0786, 1.0979]]
FROM_ADOBE = [[1.3982, -0.3982, 0], [0, 1, 0], [0, -0.0429, 1.0429]]
CODED = RED[0, 0] / 255
IN_P3 = encoded(FROM_P3 @ ((CODED + 0.055) / 1.055) ** 2.4)
P3_CHROMATICITIES = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
LINEAR = struct.pack(">I", 100_000)
STATED = {
    "R03": (lambda: adobe_rgb("jpg"), encoded(FROM_ADOBE @ CODED**2.2)),
    "gAMA": (lambda: png_with(RED, gAMA=LINEAR), encoded(CODED)),
    "grey gAMA": (lambda: png_with(RED[..., 1], gAMA=LINEAR), encoded(CODED[[1, 1, 1]])),
    "usual gAMA": (lambda: png_with(RED, gAMA=struct.pack(">I", 45455)), RED[0, 0]),
    "sRGB over gAMA": (lambda: png_with(RED, gAMA=LINEAR, sRGB=b"\0"), RED[0, 0]),
    "cHRM": (lambda: png_with(RED, cHRM=P3_CHROMATICITIES), IN_P3),
    "cICP": (lambda: png_with(RED, cICP=bytes([12, 13, 0, 1]), gAMA=LINEAR), IN_P3),
    "nclx in HEIC": (lambda: heif_with("heic", 12, 13, quality=-1), IN_P3),
    "linear nclx in AVIF": (lambda: heif_with("avif", 1, 8), encoded(CODED)),
}


@pytest.mark.parametrize("kind", STATED)
def test_colours_that_are_stated_without_a_profile_look_the_same_in_every_format(kind, upscale):
    make, expected = STATED[kind]
    source = make()
    for suffix in FORMATS:
        upscale(source, "-o", f"out.{suffix}", "--strip")
        assert gap(shown(f"out.{suffix}")[12, 12], np.array(expected, float)) < 3, suffix


def test_a_photo_with_stated_colours_keeps_them(upscale):
    pixels = photo(32, 48)
    upscale(png_with(pixels, gAMA=LINEAR), "-o", "linear.jpg")
    assert shown("linear.jpg").mean() == pytest.approx(encoded(pixels / 255).mean(), abs=1)
    for source in (adobe_rgb("jpg"), png_with(pixels, cICP=bytes([12, 13, 0, 1]))):
        upscale(source, "-o", "out.png", "--force")
        assert gap(shown("out.png"), pixels_of("out.png") / 1) > 5


def hdr_profile(by_tag):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    name = "Rec. ITU-R BT.2100 PQ".encode("utf-16-be")
    return profile + (b"cicp\0\0\0\0\x09\x10\0\x01" if by_tag else name)


def pq_beside_a_profile():
    file = save_image(RED, "in.avif", icc_profile=imagecodecs.cms_profile("srgb"))
    file.write_bytes(file.read_bytes().replace(b"nclx\0\2\0\2", b"nclx\0\x09\0\x10"))
    return file


HDR = {
    "cICP PQ": lambda: png_with(RED, cICP=bytes([9, 16, 0, 1])),
    "cICP HLG": lambda: png_with(RED, cICP=bytes([9, 18, 0, 1])),
    "HEIC": lambda: heif_with("heic", 9, 16),
    "AVIF with a profile": pq_beside_a_profile,
    "AVIF": lambda: heif_with("avif", 9, 18),
    "ICC tag": lambda: save_image(RED, "in.jpg", icc_profile=hdr_profile(by_tag=True)),
    "ICC name": lambda: save_image(RED, "in.tif", icc_profile=hdr_profile(by_tag=False)),
}


@pytest.mark.parametrize("kind", HDR)
def test_hdr_is_refused_however_it_is_marked(kind, upscale):
    assert "it is HDR" in upscale(HDR[kind](), "-o", "out.png", status=1)
    assert not Path("out.png").exists()


@pytest.mark.parametrize("suffix", FORMATS[:5])
def test_rights_and_the_panorama_tag_are_kept(suffix, upscale):
    out = Path(f"out.{suffix}")
    text = upscale(sample("rights.jpg"), "-o", out)
    tags = read_tags(out)
    assert b"Public domain</" in tags.xmp and b"GPano:ProjectionType>equirectangular" in tags.xmp
    if suffix in ("jpg", "tif"):
        with Image.open(out) as image:
            assert IptcImagePlugin.getiptcinfo(image)[2, 116] == b"Public domain"
        assert "dropped" not in text and tags.iptc
    else:
        assert "dropped its IPTC" in text and tags.general[Base.Copyright] == "Public domain"
    upscale(out, "-o", "bare.jpg", "--strip")
    content = Path("bare.jpg").read_bytes()
    assert b"Public domain" not in content and b"equirectangular" in content


def test_xmp_about_the_old_pixels_is_scaled_or_named(upscale):
    xmp = b"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
    <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description
      xmlns:GPano="http://ns.google.com/photos/1.0/panorama/" GPano:FullPanoWidthPixels="50"
      xmlns:tiff="http://ns.adobe.com/tiff/1.0/" tiff:Orientation="6"
      xmlns:xmp="http://ns.adobe.com/xap/1.0/"><xmp:Thumbnails>secret</xmp:Thumbnails>
    </rdf:Description></rdf:RDF></x:xmpmeta>"""
    text = upscale(save_image(photo(10, 20), "in.jpg", xmp=xmp), "-o", "out.jpg")
    assert "dropped XMP's Thumbnails, tiff" in text
    assert read_image(Path("out.jpg")).pixels.shape == (40, 20, 3)
    content = Path("out.jpg").read_bytes()
    assert b"FullPanoWidthPixels>100<" in content and b"secret" not in content
    assert "XMP, which is corrupt" in upscale(save_image(RED, "b.jpg", xmp=xmp[:99]), "-o", "c.jpg")


def test_text_is_kept_where_it_can_be(upscale):
    entries = {"parameters": "a portrait, 写真", "Comment": "Zoë"}
    chunks = PngImagePlugin.PngInfo()
    for key, value in entries.items():
        chunks.add_text(key, value)
    assert "dropped" not in upscale(save_image(RED, "in.png", pnginfo=chunks), "-o", "out.png")
    with Image.open("out.png") as image:
        assert image.text == entries
    assert "dropped its text 'parameters', which JPEG" in upscale("in.png", "-o", "out.jpg")
    assert read_tags(Path("out.jpg")).text == {"Comment": "Zoë"}
    assert "dropped its caBX chunk" in upscale(png_with(RED, caBX=b"signed"), "-o", "c.png")


@pytest.mark.parametrize("suffix", FORMATS[:5])
def test_maker_notes_are_never_copied(suffix, upscale):
    source = sample("makernote_preview.jpg")
    with Image.open(source) as image:
        note = image.getexif().get_ifd(IFD.Exif)[IFD.MakerNote]
    assert "dropped its maker notes" in upscale(source, "-o", f"out.{suffix}")
    content = Path(f"out.{suffix}").read_bytes()
    assert note[-200:] not in content and b"SERIAL123" in content


@pytest.mark.parametrize("from_centres", [False, True])
@pytest.mark.parametrize("as_matrix", [False, True])
def test_a_geotiff_covers_the_same_ground(from_centres, as_matrix, upscale):
    matrix = [10, 0, 0, 500, 0, -10, 0, 900, *[0] * 7, 1]
    place = {34264: matrix} if as_matrix else {33550: [10, 10, 0], 33922: [0, 0, 0, 500, 900, 0]}
    tags = [(code, "d", len(values), values) for code, values in place.items()]
    tags += [(34735, "H", 8, [1, 1, 0, 1, 1025, 0, 1, 1 + from_centres]), (42113, "s", 0, "0")]
    tifffile.imwrite("in.tif", RED, extratags=tags)
    assert "dropped its tag GDAL_NODATA" in upscale("in.tif", "-o", "out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        found = {tag.code: np.ravel(tag.value) for tag in tiff.pages.first.tags}
    if as_matrix:
        size = found[34264][0]
        origin = found[34264][3]
    else:
        size = found[33550][0]
        origin = found[33922][3] - found[33922][0] * found[33550][0]
    assert (size, origin - size / 2 * from_centres) == (5, 500 - 5 * from_centres)
    assert found[34735][-1] == 1 + from_centres
    assert "its georeferencing" in upscale("in.tif", "-o", "out.png")
    upscale("in.tif", "-o", "bare.tif", "--strip")
    assert not read_tags(Path("bare.tif")).geo


def test_corrupt_georeferencing_is_named_and_costs_no_image(upscale):
    tifffile.imwrite("in.tif", RED, extratags=[(33922, "d", 4, [1, 2, 3, 4])])
    assert "dropped its tag ModelTiepointTag" in upscale("in.tif", "-o", "out.tif")


def test_a_lossless_webp_stays_lossless(upscale):
    source = sample("lossless.webp")
    upscale(source, "-o", "exact.png")
    upscale(source, save_image(photo(20, 20), "lossy.webp"), "-o", "out", "--format", "auto")
    assert np.array_equal(pixels_of("out/lossless.webp"), pixels_of("exact.png"))
    upscale(source, "-o", "asked.webp", "--quality", 80)
    assert all(b"VP8L" not in Path(name).read_bytes() for name in ("out/lossy.webp", "asked.webp"))
