"""Downloads a published file once, however many processes ask for it, and checks its checksum."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lmlt_arch.common.errors import DownloadFailed
from lmlt_arch.common.files import file_lock


@dataclass(frozen=True)
class Source:
    url: str
    checksum: str  # "algorithm:digest". "git" is SHA-1 over a blob's header and content.

    def is_intact(self, path: Path) -> bool:
        from pooch import file_hash  # too slow to import for `--help`

        algorithm, digest = self.checksum.split(":")
        if algorithm == "git":
            content = path.read_bytes()
            return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() == digest
        return file_hash(str(path), algorithm) == digest


def download_once(
    source: Source,
    folder: Path,
    is_stored: Callable[[], bool],
    store: Callable[[Path], object],
    copies: int,
) -> None:
    """Downloads the file and passes it to `store`, unless `is_stored` says that it is there.

    Until `store` has returned, the file stays in `folder` for the next run.
    """
    if is_stored():
        return
    from lmlt_arch.common.transfer import transfer  # importing requests changes global warnings

    name = source.url.rpartition("/")[2]
    mirror = os.environ.get("LMLT_ARCH_MIRROR")
    url = f"{mirror.rstrip('/')}/{name}" if mirror else source.url
    part = folder / f".download-{name}" / name
    with file_lock(folder / f".download-{name}.lock", timeout=-1):
        if is_stored():  # by the process that held the lock before
            return
        part.parent.mkdir(parents=True, exist_ok=True)
        try:
            resumed = part.exists()
            if not (resumed and source.is_intact(part)):
                for _ in range(2 if resumed else 1):  # the earlier bytes may be to blame
                    if transfer(url, part, copies, source.is_intact):
                        break
                    part.unlink()
                else:
                    raise DownloadFailed(f"{url} does not match its checksum, so it was discarded.")
            store(part)
            part.unlink(missing_ok=True)
        finally:
            with suppress(OSError):  # it still holds a part
                part.parent.rmdir()
