"""The image formats and the limit on their size, apart from the libraries that decode them."""

FORMATS = {"png": "PNG", "jpg": "JPEG", "webp": "WEBP", "bmp": "BMP", "tif": "TIFF"}
SUFFIXES = (*(f".{suffix}" for suffix in FORMATS), ".jpeg", ".tiff")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
MAX_PIXELS = 25_000_000  # a 24-megapixel camera's photo: at x4, 4.8 GB as float32


def is_picture(name: str) -> bool:
    """Hidden files are not: macOS leaves `._photo.png` beside a photo on other file systems."""
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")
