"""Writes TIFF files of any number of pages, with their EXIF."""

import io
import struct
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
import tifffile
from PIL.ExifTags import Base

from lmlt_arch.images.exif import Entries, directory_bytes
from lmlt_arch.images.geo import GEO_TAGS
from lmlt_arch.images.raster import Raster
from lmlt_arch.images.tags import Tags

_CLASSIC_BYTES = 4_000_000_000  # past it, offsets need BigTIFF


def write_tiff(images: Iterable[Raster], file: IO[bytes], pages: int, tags: Tags) -> None:
    writer = None
    for image in images:
        settings = _layout(image)
        size = image.resolution or tags.resolution
        if size:
            settings |= {"resolution": (size.x, size.y), "resolutionunit": size.unit}
        if writer is None:
            big = pages * image.pixels.nbytes > _CLASSIC_BYTES
            writer = tifffile.TiffWriter(file, bigtiff=big, byteorder="<", ome=False)
            settings |= _first_page(tags)
        writer.write(
            image.pixels[..., 0] if image.pixels.shape[2] == 1 else image.pixels, **settings
        )
    if writer:
        writer.close()
        _append(file, tags.directories)


def _layout(image: Raster) -> dict[str, Any]:
    channels = image.pixels.shape[2]
    return {
        "photometric": "rgb" if channels > 2 else "minisblack",
        "planarconfig": "contig" if channels > 1 else None,
        "extrasamples": ["unassalpha"] if image.has_alpha else None,
        "compression": "zlib",
        "iccprofile": image.profile,
        "metadata": None,
        "software": False,
    }


def _first_page(tags: Tags) -> dict[str, Any]:
    general = dict(tags.general)
    description = general.pop(Base.ImageDescription, None)
    blocks = {Base.XMLPacket: tags.xmp, Base.IPTCNAA: tags.iptc}
    extra: list[tuple[Any, ...]] = [(tag, "B", len(v), v) for tag, v in blocks.items() if v]
    for tag, value in tags.geo.items():
        values = value if isinstance(value, str) else np.ravel(value).tolist()
        extra.append((tag, GEO_TAGS[tag], len(values), values))
    for tag, value in general.items():
        if isinstance(value, int) and 0 <= value < 2**16:
            extra.append((tag, "H", 1, value))
        elif isinstance(value, bytes) and Base.XPTitle <= tag <= Base.XPSubject:
            extra.append((tag, "B", len(value), value))
        elif isinstance(value, str | bytes):
            extra.append((tag, "s", 0, value))
    extra += [(tag - 1, "I", 1, 0) for tag in tags.directories]
    return {"description": tags.imagej or description, "extratags": extra}


def _append(file: IO[bytes], directories: dict[int, Entries]) -> None:
    """Appends EXIF's directories. tifffile refuses their tags, so each was written one lower."""
    file.seek(0)
    head = file.read(16)
    file.seek(0)
    tiff: Any = tifffile.TiffFile(file)
    for tag, entries in directories.items():
        file.write(b"\0" * (file.seek(0, io.SEEK_END) % 2))
        offset = file.tell()
        file.write(directory_bytes(entries, tag, offset, head[: 16 if tiff.is_bigtiff else 8]))
        file.seek(tiff.pages.first.tags[tag - 1].offset)
        layout, kind = ("<HHQQ", "IFD8") if tiff.is_bigtiff else ("<HHII", "LONG")
        file.write(struct.pack(layout, tag, tifffile.DATATYPE[kind], 1, offset))
