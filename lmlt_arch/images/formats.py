"""The image formats and the limits on their size, apart from the libraries that decode them."""

from dataclasses import dataclass
from pathlib import Path

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
MAX_PIXELS = 25_000_000  # a 24-megapixel camera's photo
MAX_PREPARED_PIXELS = 64_000_000  # `prepare` only reduces, so it takes more
DEFAULT_QUALITY = 95


@dataclass(frozen=True)
class Format:
    """A format that we write, and what it can hold."""

    name: str
    suffixes: tuple[str, ...]  # the first is the one that we give
    max_side: int = 2**31 - 1
    max_area: int = 2**62
    alpha: bool = True
    deep: bool = False  # 16 bits
    lossy: bool = False
    exif: bool = True  # and a colour profile
    animations: bool = False
    pages: bool = False


_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".jfi", ".pjpeg", ".pjp")
FORMATS = {
    "png": Format("PNG", (".png", ".apng"), max_side=1_000_000, deep=True, animations=True),
    "jpg": Format("JPEG", _JPEG, max_side=65_500, alpha=False, lossy=True),
    "webp": Format("WebP", (".webp",), max_side=16_383, lossy=True, animations=True),
    # Past these limits, libavif refuses to read it back.
    "avif": Format("AVIF", (".avif",), 32_768, 16_384**2, lossy=True, animations=True),
    "gif": Format("GIF", (".gif",), max_side=65_535, exif=False, animations=True),
    "bmp": Format("BMP", (".bmp",), max_area=1_400_000_000, alpha=False, exif=False),
    "tif": Format("TIFF", (".tif", ".tiff"), deep=True, pages=True),
}
_WRITTEN = {suffix: each for each in FORMATS.values() for suffix in each.suffixes}
_READ = (*_WRITTEN, ".heic", ".heif", ".hif")
_OTHER_IMAGES = (
    ".jxl",
    ".jp2",
    ".j2k",
    ".jxr",
    ".exr",
    ".hdr",
    ".psd",
    ".tga",
    ".dds",
    ".ico",
    ".qoi",
    ".ppm",
    ".pgm",
    ".pbm",
    ".pnm",
    ".pcx",
    ".svg",
    ".pdf",
    ".eps",
    ".dcm",
    ".fits",
    ".dng",
    ".raw",
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".orf",
    ".raf",
    ".rw2",
)
READ_NAMES = "JPEG, PNG, HEIC, AVIF, WebP, GIF, BMP or TIFF"


def format_of(path: Path) -> Format | None:
    """Returns the format in which a file of this name is written, if we write it."""
    return _WRITTEN.get(path.suffix.lower())


def is_image(name: str) -> bool:
    """Whether we read this file. Hidden ones, such as macOS's `._photo.png`, do not count."""
    return name.lower().endswith(_READ) and not name.startswith(".")


def has_image_suffix(path: Path) -> bool:
    """Whether the suffix is that of any image format, including those that we cannot read."""
    return path.suffix.lower() in (*_READ, *_OTHER_IMAGES)
