"""Encodes images with their depth, alpha, colour profile, metadata and timing."""

import io
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import Image, PngImagePlugin

from lmlt_arch.common.errors import UserError
from lmlt_arch.images.colour import in_srgb, is_grey_profile
from lmlt_arch.images.formats import DEFAULT_QUALITY, FORMATS, Format, format_of
from lmlt_arch.images.raster import Raster
from lmlt_arch.images.tags import Tags
from lmlt_arch.images.writing_tiff import write_tiff

# In bytes, with the signature.
_PNG_HEADER = 33
_JFIF_HEADER = 20

_MAX_DPI = {"JPEG": 65_535, "PNG": 5e7, "BMP": 5e7}  # a micrograph may pass it, and then EXIF tells


@dataclass(frozen=True)
class WriteOptions:
    format: Format
    quality: int = DEFAULT_QUALITY
    tags: Tags = field(default_factory=Tags)
    frames: int = 1
    plays: int = 0  # of an animation
    lossless: bool = False  # for WebP


def write_images(images: Iterable[Raster], file: IO[bytes], options: WriteOptions) -> None:
    """Writes one image, an animation or a stack. A stack is never in memory all at once."""
    if options.format.pages:
        return write_tiff(images, file, options.frames, options.tags)
    images = map(partial(_with_colours_for, options.format), images)
    if options.frames > 1:
        return _write_animation(images, file, options)
    (image,) = images
    if options.format.name == "PNG":
        return _write_png(image, file, options)
    if options.format.name == "JPEG":
        return _write_jpeg(image, file, options)
    settings = _settings(options, image.profile)
    pil_image = _for_pillow(image)
    del image  # it may be half a gigabyte
    pil_image.save(file, **settings)


def _with_colours_for(format_: Format, image: Raster) -> Raster:
    """Converts the image to sRGB if the format cannot hold its profile."""
    is_grey = image.profile and is_grey_profile(image.profile)
    misfits = is_grey and format_.name in ("WebP", "AVIF")
    return in_srgb(image) if misfits or not format_.exif else image


def encode_image(image: Raster, path: Path) -> bytes:
    """Encodes the image in the format that the suffix names."""
    format_ = format_of(path)
    if format_ is None:
        raise UserError(f"Cannot write {path}: use one of the suffixes {', '.join(FORMATS)}.")
    file = io.BytesIO()
    write_images([image], file, WriteOptions(format_))
    return file.getvalue()


def encode_png(image: Raster, compression: int = 1, **tuning: Any) -> bytes:
    """Encodes the pixels as a PNG without any metadata."""
    pixels = np.ascontiguousarray(image.pixels, image.pixels.dtype.newbyteorder("="))
    pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels  # that axis may have any stride
    return bytes(imagecodecs.png_encode(pixels, level=compression, **tuning))


def _write_png(image: Raster, file: IO[bytes], options: WriteOptions) -> None:
    codes = imagecodecs.PNG  # an upscaled image is smooth, so these are faster and no larger
    png = memoryview(encode_png(image, filter=codes.FILTER.UP, strategy=codes.STRATEGY.RLE))
    start = _start(options, image.profile, _PNG_HEADER)
    file.writelines([png[:_PNG_HEADER], start[_PNG_HEADER:], png[_PNG_HEADER:]])


def _write_jpeg(image: Raster, file: IO[bytes], options: WriteOptions) -> None:
    pixels = np.ascontiguousarray(image.in_8_bits().opaque())
    jpeg = memoryview(imagecodecs.jpeg8_encode(pixels, options.quality, subsampling="444"))
    file.writelines([_start(options, image.profile, _JFIF_HEADER), jpeg[_JFIF_HEADER:]])


def _start(options: WriteOptions, profile: bytes | None, header: int) -> bytes:
    """Returns the header and the metadata that Pillow writes for an image of one pixel.

    imagecodecs writes no metadata, and Pillow would copy a large image and round one of 16 bits.
    """
    dot = Image.new("L", (1, 1))
    full = io.BytesIO()
    bare = io.BytesIO()
    dot.save(full, **_settings(options, profile))
    dot.save(bare, **_settings(WriteOptions(options.format, options.quality), None))
    return full.getvalue()[: header + full.tell() - bare.tell()]


def _write_animation(images: Iterable[Raster], file: IO[bytes], options: WriteOptions) -> None:
    frames = []
    durations = []
    profile = None
    for image in images:
        frames.append(_for_pillow(image))
        durations.append(image.duration)
        profile = image.profile
    if len({frame.mode for frame in frames}) > 1:
        frames = [frame.convert("RGBA") for frame in frames]
    settings: dict[str, Any] = _settings(options, profile) | {"loop": options.plays}
    tick = 1
    if options.format.name == "GIF":  # it counts repeats, and a frame is drawn over the last
        settings |= {"loop": None if options.plays == 1 else max(options.plays - 1, 0)}
        settings |= {"disposal": 2 if frames[0].has_transparency_data else 1}
        tick = 10
    ends = (np.cumsum([0, *durations]) / tick).round().astype(int) * tick  # so that none drifts
    frames[0].save(
        file, save_all=True, append_images=frames[1:], duration=np.diff(ends).tolist(), **settings
    )


def _for_pillow(image: Raster) -> Image.Image:
    image = image.in_8_bits()
    if image.has_alpha and not image.transparent:
        image = Raster(image.opaque())
    return image.to_pil()


def _settings(options: WriteOptions, profile: bytes | None) -> dict[str, Any]:
    name = options.format.name
    tags = options.tags
    settings: dict[str, Any] = {"format": name, "icc_profile": profile, "exif": tags.exif()}
    dpi = tags.resolution.dpi if tags.resolution else None
    if dpi and max(dpi) <= _MAX_DPI.get(name, 0):
        settings["dpi"] = dpi
    if options.format.lossy:
        settings |= {"quality": options.quality, "subsampling": "4:4:4", "xmp": tags.xmp}
    if options.lossless:
        settings |= {"lossless": True, "quality": 50}  # there, quality is the encoder's effort
    if "Comment" in tags.text:
        settings["comment"] = tags.text["Comment"].encode()
    if tags.iptc:
        settings["extra"] = _iptc_segment(tags.iptc)
    if name == "PNG":
        chunks = PngImagePlugin.PngInfo()
        settings["pnginfo"] = chunks
        for key, value in tags.text.items():
            chunks.add_text(key, value)
        if tags.xmp:
            chunks.add_itxt("XML:com.adobe.xmp", tags.xmp)
    return settings


def _iptc_segment(record: bytes) -> bytes:
    """Builds the JPEG segment for an IPTC record, which Pillow does not write."""
    resource = b"8BIM\x04\x04\0\0" + struct.pack(">I", len(record)) + record
    content = b"Photoshop 3.0\0" + resource + b"\0" * (len(record) % 2)
    return b"\xff\xed" + struct.pack(">H", len(content) + 2) + content
