"""Fetching published weights and data sets, checked against their checksums."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pooch

from lmlt_arch.common.errors import UserError, suggestion
from lmlt_arch.common.files import staging, write_atomically
from lmlt_arch.common.locks import held
from lmlt_arch.data.sources import DATA, WEIGHTS, WEIGHTS_FOLDER, Source
from lmlt_arch.data.unpacking import unpack
from lmlt_arch.weights.own import BODIES, OWN, shipped_file

NAMES = (*WEIGHTS, *OWN)  # of weights


def canonical(name: str) -> str:
    names = {known.lower(): known for known in (*NAMES, *DATA)}
    if name.lower() == "manga109":
        raise UserError("Manga109 is given out only on request by its makers: see docs/data.md.")
    if name.lower() in ("set5", "set14", "b100", "urban100"):
        return "benchmark"
    if name.lower() not in names:
        raise UserError(f"Nothing is published as {name}. {suggestion(name, names.values())}")
    return names[name.lower()]


def download(name: str, root: Path) -> Path:
    """Puts it where the option files look for it under `root`, and returns that place."""
    if name in WEIGHTS:
        return _weights(name, root / WEIGHTS_FOLDER, replace=False)
    if name in OWN:
        body = download(BODIES[name], root) if name in BODIES else None
        return _own_weights(name, body, root / WEIGHTS_FOLDER, replace=False)
    return _data(DATA[name], root / "datasets")


def weights_file(file_or_name: str | os.PathLike[str]) -> Path:
    """A file as it is. A published name comes from the workspace, or else from the cache."""
    path, name = Path(file_or_name).expanduser(), os.fspath(file_or_name)
    if path.is_file() or path.suffix or path.name != name:
        return path
    if name not in NAMES:
        raise UserError(f"{name} is neither a file nor a published name. {suggestion(name, NAMES)}")
    cache = Path(os.environ.get("LMLT_ARCH_CACHE") or pooch.os_cache("lmlt-arch"))
    if name in BODIES:
        return _own_weights(name, weights_file(BODIES[name]), cache, replace=True)
    if name in OWN:
        return shipped_file(name)
    if (local := WEIGHTS_FOLDER / f"{name}.pth").exists() and _intact(local, WEIGHTS[name]):
        return local
    return _weights(name, cache, replace=True)


def _own_weights(name: str, body: Path | None, folder: Path, replace: bool) -> Path:
    """What we ship, laid over `body`, as a checkpoint that any BasicSR reads."""
    from lmlt_arch.weights.checkpoints import encode_checkpoint, read_checkpoint  # imports torch

    ours, path = read_checkpoint(shipped_file(name)), folder / f"{name}.pth"
    state = (read_checkpoint(body).state if body else {}) | ours.state
    was_there = path.exists()  # asked first, since another process may store it at any moment
    with suppress(UserError):
        found = read_checkpoint(path).state
        if found.keys() == state.keys() and all(found[key].equal(state[key]) for key in state):
            return path
    if was_there and not replace:
        raise UserError(f"{path} is there but holds other weights. Move it, and try again.")
    write_atomically(path, encode_checkpoint(state, path, ours.training))
    return path


def _weights(name: str, folder: Path, replace: bool) -> Path:
    path, source = folder / f"{name}.pth", WEIGHTS[name]

    def is_stored() -> bool:
        if not path.exists():
            return False
        if not (intact := _intact(path, source)) and not replace:
            raise UserError(
                f"{path} is there but is not the published file. Move it, and try again."
            )
        return intact

    _fetch_once(source, folder, is_stored, store=lambda file: file.replace(path), copies=1)
    return path


def _data(source: Source, datasets: Path) -> Path:
    target = datasets / source.target
    receipt = target / f".{source.checksum.replace(':', '-')}"

    def store(archive: Path) -> None:
        with staging(datasets) as scratch:
            names = unpack(archive, source.folder, target, scratch)
            write_atomically(receipt, "\n".join(names).encode())

    _fetch_once(source, datasets, lambda: _is_whole(receipt), store, copies=2)
    return target


def _is_whole(receipt: Path) -> bool:
    """It lists what was unpacked. An earlier release's is empty, and stands for any picture."""
    if not receipt.exists():
        return False
    if names := receipt.read_text(encoding="utf-8").splitlines():
        return all((receipt.parent / name).exists() for name in names)
    return any(receipt.parent.rglob("*.png"))


def _fetch_once(
    source: Source,
    folder: Path,
    is_stored: Callable[[], bool],
    store: Callable[[Path], object],
    copies: int,
) -> None:
    """Downloads and checks the file, and passes it to `store`, unless `is_stored` says it is there.

    Until `store` has returned, the file stays in `folder` for the next run.
    """
    if is_stored():  # before the lock, which a read-only folder would refuse
        return
    from lmlt_arch.data.transfer import transfer  # importing requests changes the host's warnings

    name = source.url.rpartition("/")[2]
    mirror = os.environ.get("LMLT_ARCH_MIRROR")
    url, place = (
        f"{mirror.rstrip('/')}/{name}" if mirror else source.url,
        folder / f".download-{name}",
    )
    # Several processes may ask for the same weights at once, and would append to one file.
    with _removed_if_empty(place), held(place, wait=True):
        if is_stored():  # by the process that held the lock before
            return
        part = place / name
        resumed = part.exists()
        if not (resumed and _intact(part, source)):
            for _ in range(2 if resumed else 1):  # the earlier bytes may be to blame
                if transfer(url, part, copies, lambda file: _intact(file, source)):
                    break
                part.unlink()
            else:
                raise UserError(f"{url} does not match its checksum, so it was discarded.")
        store(part)
        part.unlink(missing_ok=True)


@contextmanager
def _removed_if_empty(folder: Path) -> Iterator[None]:
    try:
        yield
    finally:
        with suppress(OSError):  # it still holds a part
            folder.rmdir()


def _intact(path: Path, source: Source) -> bool:
    algorithm, digest = source.checksum.split(":")
    if algorithm == "git":
        content = path.read_bytes()
        return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() == digest
    return pooch.file_hash(str(path), algorithm) == digest
