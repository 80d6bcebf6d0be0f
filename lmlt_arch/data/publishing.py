"""Writes a set so that it appears completely or not at all."""

import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import lmdb
from tqdm import tqdm

from lmlt_arch.common.errors import UserError, first_few, first_line
from lmlt_arch.common.files import PARTIAL_PREFIX, file_lock, refuse_existing, staging
from lmlt_arch.common.threads import ahead, background
from lmlt_arch.data.layout import SCALES, gt_subfolder, lq_subfolder
from lmlt_arch.data.writers import Entry, FolderWriter, LmdbWriter
from lmlt_arch.images.finding import real

MAX_THREADS = 16  # each holds a photo, and several copies of it in float64

Converted = tuple[dict[str, list[Entry]], list[str]]  # entries by place, and what was done
Jobs = dict[str, Callable[[], Converted]]  # by the name that messages give their source


@dataclass
class Outcome:
    outputs: list[Path]
    written: int = 0
    failures: list[str] = field(default_factory=list)
    skipped_notes: list[str] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)  # what was done, and to which files


def lmdb_key(stem: str) -> str:
    """Returns a key for upstream BasicSR, which reads only ASCII and cuts at a dot or a space."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", stem)


def scales_in(out: Path, as_lmdb: bool) -> set[int]:
    return {scale for scale in SCALES if (out / lq_subfolder(scale, as_lmdb)).exists()}


def check_parts(sources: list[Path], outputs: list[Path], force: bool) -> None:
    for output in outputs:
        if any(real(source).is_relative_to(real(output)) for source in sources):
            raise UserError(f"{output} holds a source and would be replaced. Use another --out.")
    refuse_existing(outputs, force, ", or name another --out")


def check_no_stale_inputs(out: Path, places: list[str], as_lmdb: bool) -> None:
    present = (lq_subfolder(scale, as_lmdb) for scale in sorted(scales_in(out, as_lmdb)))
    stale = [str(out / part) for part in present if part not in places]
    if stale:
        raise UserError(
            f"{first_few(stale)} would not match the new ground truth. Use another --out."
        )


def write_set(
    jobs: Jobs, out: Path, places: list[str], as_lmdb: bool, force: bool, outcome: Outcome
) -> None:
    """Runs the jobs and publishes their entries. A job that fails is left out and reported."""
    watched = {gt_subfolder(as_lmdb), *places}
    if gt_subfolder(as_lmdb) in places:  # inputs of any other scale would not match it
        watched |= {lq_subfolder(scale, as_lmdb) for scale in SCALES}
    try:
        before = _versions(out, watched)
        with staging(out) as scratch:
            _write(jobs, {part: scratch / part for part in places}, as_lmdb, outcome)
            if not outcome.written:
                raise UserError("\n".join([*outcome.failures, "Nothing was written."]))
            with file_lock(out / f"{PARTIAL_PREFIX}publishing.lock", timeout=-1):
                is_taken = not force and _versions(out, places)
                if is_taken or _versions(out, watched) != before:
                    raise UserError(
                        f"Another command wrote to {out} meanwhile. Nothing was written."
                    )
                _publish(scratch, out, places)
    except (OSError, lmdb.Error) as error:
        raise UserError(f"Cannot write to {out}: {first_line(error)}") from None


def _versions(out: Path, parts: Iterable[str]) -> dict[str, int]:
    """Returns the inode of each part that exists. Publishing a part gives it another."""
    return {part: (out / part).lstat().st_ino for part in parts if os.path.lexists(out / part)}


def _write(jobs: Jobs, paths: dict[str, Path], as_lmdb: bool, outcome: Outcome) -> None:
    threads = min(os.cpu_count() or 1, MAX_THREADS)
    kind = LmdbWriter if as_lmdb else FolderWriter
    with ExitStack() as stack:
        writers = {part: kind(path) for part, path in paths.items()}
        for writer in writers.values():
            stack.enter_context(closing(writer))
        pool = stack.enter_context(background(threads))
        results = ahead(pool, lambda job: job(), jobs.values(), threads)
        for source, result in zip(tqdm(jobs, unit="image"), results, strict=True):
            try:
                entries, notes = result.result()
            except UserError as error:
                outcome.failures.append(str(error))
                continue
            for part, writer in writers.items():
                writer.add(entries[part])
            for note in notes:
                outcome.notes.setdefault(note, []).append(source)
            outcome.written += 1


def _publish(scratch: Path, out: Path, places: list[str]) -> None:
    """Moves the set into place. All old parts leave first, so even a kill cannot mix two sets."""
    old = [part for part in places if os.path.lexists(out / part)]
    for part in old:
        with suppress(OSError):  # a link that leads nowhere, or a file system without modes
            shutil.copymode(out / part, scratch / part)
    moves = [(out / part, scratch / "replaced" / part) for part in old]
    moves += [(scratch / part, out / part) for part in places]
    with ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
