"""Reads image files. The content of a file picks its decoder, whatever its suffix is."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from PIL import Image, UnidentifiedImageError

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.memory import is_out_of_memory
from lmlt_arch.images.decoders import Decoder, Header
from lmlt_arch.images.decoders.heif import AvifDecoder, HeicDecoder
from lmlt_arch.images.decoders.pillow import PillowDecoder
from lmlt_arch.images.decoders.tiff import TiffDecoder
from lmlt_arch.images.formats import READ_NAMES
from lmlt_arch.images.raster import Raster
from lmlt_arch.images.tags import Tags


def _decoder(file: IO[bytes]) -> Decoder:
    start = file.read(8)
    file.seek(0)
    if start.startswith((b"II", b"MM")):
        return TiffDecoder(file)
    if start.endswith(b"ftyp"):
        with suppress(UnidentifiedImageError):
            return AvifDecoder(file)
        return HeicDecoder(file)
    return PillowDecoder(file)


@contextmanager
def _decoding(source: Path | bytes, name: object = None) -> Iterator[Decoder]:
    """Yields the file's decoder, and turns any failure into a UserError that names the file."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            yield _decoder(file)
    except UserError:
        raise
    except UnidentifiedImageError:
        raise UserError(f"Cannot read {name or source}: not a {READ_NAMES} image.") from None
    except Exception as error:  # decoders report corruption in many ways
        if is_out_of_memory(error):
            raise
        raise UserError(f"Cannot read {name or source}: {first_line(error)}") from None


def read_header(path: Path) -> Header:
    with _decoding(path) as decoder:
        return decoder.header()


def read_tags(path: Path) -> Tags:
    with _decoding(path) as decoder:
        return decoder.tags()


def read_image(source: Path | bytes, name: object = None, max_pixels: int | None = None) -> Raster:
    """Returns the first image of a file, whatever else it holds."""
    with _decoding(source, name) as decoder:
        _check_frame(decoder, 0, max_pixels, name or source)
        return decoder.still()


def read_frames(path: Path, max_pixels: int) -> Iterator[Raster]:
    with _decoding(path) as decoder:
        for index in range(decoder.header().frames):
            _check_frame(decoder, index, max_pixels, path)
            yield decoder.frame(index)


def _check_frame(decoder: Decoder, index: int, max_pixels: int | None, name: object) -> None:
    height, width = decoder.size(index)
    check_size(width, height, max_pixels, name)


@contextmanager
def pillow_limit(max_pixels: int) -> Iterator[None]:
    """Moves Pillow's own limit, which would otherwise overrule a higher one of ours.

    Pillow applies it to outputs too. It stops a GIF's frame before our own limit could.
    """
    before = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = 16 * max_pixels
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def check_size(
    width: int, height: int, max_pixels: int | None, name: object, frames: int = 1
) -> None:
    if max_pixels is not None and frames * width * height > max_pixels:
        count = f"{frames:,} frames of " if frames > 1 else ""
        raise UserError(
            f"{name} has {count}{width}x{height} pixels, past the limit of {max_pixels:,}. "
            "--max-pixels (max_pixels in Python) raises it."
        )
