"""Finding the image files under a folder."""

from pathlib import Path

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import STAGING_PREFIX
from lmlt_arch.images.formats import is_picture


def find_pictures(source: Path) -> list[Path]:
    """The file itself, or the pictures anywhere under a folder, in a fixed order."""
    if not source.exists():
        raise UserError(f"There is no file or folder {source}.")
    if not source.is_dir():
        return [source] if is_picture(source.name) else []
    found = (path for path in source.rglob("*") if is_picture(path.name) and not path.is_dir())
    return sorted(path for path in found if not path.parent.name.startswith(STAGING_PREFIX))
