"""Set5 and Set14 from a second host, for when that of the benchmarks is down.

Other versions of these sets are in circulation, which score differently. So an archive is accepted
only if its images have the names and the pixels of the standard ones.
"""

import hashlib
import io
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from PIL import Image

from lmlt_arch.common.download import Source
from lmlt_arch.data.layout import GT_FOLDER
from lmlt_arch.data.prepare import prepare

_SCALES = (2, 3, 4)


@dataclass(frozen=True)
class GroundTruth(Source):
    """An archive of PNG files, whose checksum is `pixel_checksum`."""

    def is_intact(self, path: Path) -> bool:
        try:
            return pixel_checksum(_images_in(path)) == self.checksum
        except (tarfile.TarError, zlib.error, EOFError, OSError):  # as a part of the archive gives
            return False


def _at_hugging_face(name: str, digest: str) -> GroundTruth:
    url = f"https://huggingface.co/datasets/eugenesiow/{name}/resolve/main/data/{name}_HR.tar.gz"
    return GroundTruth(url, f"pixels:{digest}")


SECOND_SOURCES = {
    "Set5": _at_hugging_face("Set5", "5854e80a3286930ab8322db9f7447d46"),
    "Set14": _at_hugging_face("Set14", "03ce70d9d30d75f3141eebee70cd8004"),
}


def pixel_checksum(files: dict[str, bytes]) -> str:
    """Returns a checksum of the images' names, sizes and RGB values, however they are encoded."""
    hashed = hashlib.sha256()
    for name, content in sorted(files.items()):
        with Image.open(io.BytesIO(content)) as image:
            hashed.update(f"{name} {image.width}x{image.height}".encode())
            hashed.update(image.convert("RGB").tobytes())
    return f"pixels:{hashed.hexdigest()[:32]}"


def _images_in(archive: Path) -> dict[str, bytes]:
    files = {}
    with tarfile.open(archive) as members:
        for member in members:
            name = PurePosixPath(member.name).name
            is_image = member.isfile() and name.endswith(".png") and not name.startswith(".")
            content = members.extractfile(member) if is_image else None
            if content:
                files[name] = content.read()
    return files


def unpack_with_inputs(archive: Path, folder: Path) -> None:
    """Writes the ground truth into the folder, and makes the standard inputs from it."""
    (folder / GT_FOLDER).mkdir(parents=True)
    for name, content in _images_in(archive).items():
        # Only the pixels were checked, so a colour profile or a rotation must not come along.
        with Image.open(io.BytesIO(content)) as image:
            bare = image.convert("L" if image.mode == "L" else "RGB")
        bare.info.clear()
        bare.save(folder / GT_FOLDER / name)
    prepare([folder / GT_FOLDER], folder, _SCALES, as_lmdb=False)
