"""Reading image files as people really save them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.images.formats import FORMATS
from lmlt_arch.images.opencv import cv2
from lmlt_arch.images.pictures import Picture, Pixels

# EXIF orientation: whether to mirror, and then how many quarter turns to the left.
_ORIENTATIONS = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}


@contextmanager
def _decoding(source: Path | bytes, name: object) -> Iterator[IO[bytes]]:
    """The open file. Whatever fails inside is blamed on `name`."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            yield file
    except (UserError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise UserError(f"Cannot read {name}: not a PNG, JPEG, WebP, BMP or TIFF image.") from None
    except Exception as error:  # decoders report damage in many ways
        raise UserError(f"Cannot read {name}: {first_line(error)}") from None


def _open(file: IO[bytes]) -> Any:
    return Image.open(file, formats=list(FORMATS.values()))


def read_header(path: Path) -> tuple[int, int, bool]:
    """Height, width and whether there is alpha, without decoding."""
    with _decoding(path, path) as file, _open(file) as image:
        return image.height, image.width, image.has_transparency_data


def read_picture(
    source: Path | bytes, name: object = None, max_pixels: int | None = None
) -> Picture:
    name = name or source
    with _decoding(source, name) as file:
        if picture := _read_16_bit_tiff(file, name, max_pixels):
            return picture
        with _open(file) as image:
            check_size(image.width, image.height, max_pixels, name)
            layout = str(image.tile[0][3]) if image.format == "PNG" else ""
            if layout not in ("RGB;16B", "RGBA;16B", "LA;16B"):
                return from_pil(image)
            pixels = _decode_with_opencv(file)[..., [0, 3] if "LA" in layout else slice(None)]
            pixels = _upright(pixels, image.getexif().get(ExifTags.Base.Orientation, 1))
            return Picture(pixels, image.info.get("icc_profile"))


def check_size(width: int, height: int, max_pixels: int | None, name: object) -> None:
    if max_pixels is not None and width * height > max_pixels:
        raise UserError(
            f"{name} has {width}x{height} pixels, past the limit of {max_pixels:,}. "
            "--max-pixels (max_pixels in Python) raises it."
        )


def from_pil(image: Image.Image) -> Picture:
    profile = image.info.get("icc_profile") or None
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        return Picture(np.asarray(image).astype(np.uint16)[..., None], profile)
    if image.mode in ("I", "F"):
        raise ValueError("32-bit and signed values are not supported. Use 8 or 16 bits.")
    if image.mode in ("CMYK", "LAB"):
        if profile:  # it describes the inks, so it is used up here
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
        profile = None
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    image = image.convert(mode + "A" if image.has_transparency_data else mode)
    return Picture(np.atleast_3d(np.asarray(image)), profile)


# Pillow drops the low byte of any 16-bit image that has more than one channel.
def _decode_with_opencv(file: IO[bytes]) -> Pixels:
    file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("its pixels are damaged")
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def _read_16_bit_tiff(file: IO[bytes], name: object, max_pixels: int | None) -> Picture | None:
    is_tiff = file.read(2) in (b"II", b"MM")
    file.seek(0)
    page: Any = tifffile.TiffFile(file).pages.first if is_tiff else None
    colours = page and {"MINISBLACK": 1, "RGB": 3}.get(getattr(page.photometric, "name", ""))
    if not (
        colours
        and page.bitspersample == 16
        and page.dtype == np.uint16
        and page.samplesperpixel > 1
    ):
        return None
    check_size(page.imagewidth, page.imagelength, max_pixels, name)
    if page.compression == tifffile.COMPRESSION.LZW and colours == 3 and page.axes == "YXS":
        pixels = _decode_with_opencv(file)  # tifffile has no LZW of its own. This comes upright.
    else:
        pixels = np.moveaxis(page.asarray(), page.axes.index("S"), -1)
        pixels = _upright(pixels, page.tags.valueof("Orientation", 1))
    pixels = np.ascontiguousarray(pixels[..., : colours + 1])
    if page.extrasamples[:1] == (tifffile.EXTRASAMPLE.ASSOCALPHA,):  # premultiplied
        straight = pixels[..., :-1] * 65535.0 / pixels[..., -1:].clip(1)
        pixels[..., :-1] = straight.round().clip(0, 65535)
    return Picture(pixels, page.tags.valueof("InterColorProfile"))


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    mirror, turns = _ORIENTATIONS.get(orientation, (0, 0))
    return np.ascontiguousarray(np.rot90(pixels[:, ::-1] if mirror else pixels, turns))
