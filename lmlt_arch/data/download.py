"""Fetching published weights and data sets, checked against their checksums."""

import hashlib
import os
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import pooch

from lmlt_arch.common.errors import UserError, first_line, nearest
from lmlt_arch.common.files import atomic, clear_leftovers, staging, write_atomically
from lmlt_arch.data.sources import DATA, WEIGHTS, WEIGHTS_FOLDER, Source
from lmlt_arch.weights.own import BODIES, OWN, shipped_file

NAMES = (*WEIGHTS, *OWN)  # of weights


def canonical(name: str) -> str:
    names = {known.lower(): known for known in (*NAMES, *DATA)}
    if name.lower() == "manga109":
        raise UserError("Manga109 is given out only on request by its makers: see docs/data.md.")
    if name.lower() in ("set5", "set14", "b100", "urban100"):
        return "benchmark"
    if name.lower() not in names:
        raise UserError(f"Nothing is published as {name}. {nearest(name, names.values())}")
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
        raise UserError(f"{name} is neither a file nor a published name. {nearest(name, NAMES)}")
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
    with suppress(UserError):
        found = read_checkpoint(path).state
        if found.keys() == state.keys() and all(found[key].equal(state[key]) for key in state):
            return path
    if path.exists() and not replace:
        raise UserError(f"{path} is there but holds other weights. Move it, and try again.")
    write_atomically(path, encode_checkpoint(state, path, ours.training))
    return path


def _weights(name: str, folder: Path, replace: bool) -> Path:
    path = folder / f"{name}.pth"
    if path.exists() and _intact(path, WEIGHTS[name]):
        return path
    if path.exists() and not replace:
        raise UserError(f"{path} is there but is not the published file. Move it, and try again.")
    with atomic(path) as draft:
        _fetch(WEIGHTS[name], draft)
    return path


def _data(source: Source, datasets: Path) -> Path:
    target = datasets / source.target
    receipt = target / f".{source.checksum.replace(':', '-')}"
    if receipt.exists():
        return target
    clear_leftovers(datasets)
    with staging(datasets) as scratch:
        archive = scratch / "archive"
        _fetch(source, archive)
        if source.url.endswith(".zip"):
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(scratch)
        else:
            with tarfile.open(archive) as tarred:
                tarred.extractall(scratch, filter="data")
        _merge(scratch / source.folder, target)
    receipt.touch()
    return target


def _merge(new: Path, target: Path) -> None:
    """Moves in what is not there yet. What the user already has stays."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        new.rename(target)
    elif new.is_dir():
        for child in new.iterdir():
            _merge(child, target / child.name)


def _fetch(source: Source, path: Path) -> None:
    url = source.url
    if mirror := os.environ.get("LMLT_ARCH_MIRROR"):
        url = f"{mirror.rstrip('/')}/{url.rpartition('/')[2]}"
    try:
        pooch.HTTPDownloader(progressbar=True, timeout=60, chunk_size=1 << 20)(url, str(path), None)
    except OSError as error:
        raise UserError(f"Cannot download {url}: {first_line(error)}") from None
    if not _intact(path, source):
        raise UserError(f"{url} does not match its checksum, so it was discarded.")


def _intact(path: Path, source: Source) -> bool:
    algorithm, digest = source.checksum.split(":")
    if algorithm == "git":
        content = path.read_bytes()
        return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() == digest
    return pooch.file_hash(str(path), algorithm) == digest
