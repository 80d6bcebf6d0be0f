"""From photos to a set of truth images and their standard bicubic inputs."""

import os
import re
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import lmdb
from tqdm import tqdm

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.files import Names, clear_leftovers, some, staging
from lmlt_arch.common.pipeline import ahead, background
from lmlt_arch.data.cutting import convert
from lmlt_arch.data.layout import INPUTS, SCALES, TRUTH, place
from lmlt_arch.data.stores import FolderStore, LmdbStore
from lmlt_arch.images.finding import find_pictures, none_found, real

MAX_THREADS = 16  # each holds a photo, and several copies of it in float64


@dataclass
class Outcome:
    outputs: list[Path]
    written: int = 0
    failures: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)  # what was done, and to which files


def prepare(
    sources: list[Path], out: Path, scales: Iterable[int], as_lmdb: bool, force: bool = False
) -> Outcome:
    """The set appears whole or not at all. Unreadable files are left out and reported."""
    # Where the truth is already in its place, only its inputs are made.
    in_place = {real(source) for source in sources} == {real(out / place(1, as_lmdb))}
    # Otherwise, inputs at other scales would be left beside a truth that is no longer theirs.
    others = set() if in_place else _scales_in(out, as_lmdb) - set(scales)
    wanted = sorted({*scales, *others, *([] if in_place else [1])})
    places = {s: place(s, as_lmdb) for s in wanted}
    outcome = Outcome([out / part for part in places.values()])
    if others:
        outcome.notes["Made again, to match the new truth"] = [
            str(out / places[s]) for s in sorted(others)
        ]
    _check_outputs(sources, outcome.outputs, force)
    names = _name(_find(sources, out, outcome), as_lmdb)
    renamed = {file: name for file, name in names.items() if name != file.stem and not as_lmdb}
    if renamed and in_place:
        raise UserError(
            f"{some(list(map(str, renamed)))}: another truth has the same name, so their inputs "
            "would be mixed up. Rename them, or use another --out."
        )
    if renamed:
        outcome.notes["Renamed, as the name was taken"] = [
            f"{f} as {n}" for f, n in renamed.items()
        ]

    try:
        clear_leftovers(out)
        with staging(out) as scratch:
            _write(names, {s: scratch / part for s, part in places.items()}, as_lmdb, outcome)
            if not outcome.written:
                raise UserError("\n".join([*outcome.failures, "Nothing was written."]))
            if not in_place and not _scales_in(out, as_lmdb) <= places.keys():
                raise UserError(f"Another command wrote to {out} meanwhile. Nothing was written.")
            _publish(scratch, out, list(places.values()))
    except (OSError, lmdb.Error) as error:
        raise UserError(f"Cannot write to {out}: {first_line(error)}") from None
    return outcome


def _scales_in(out: Path, as_lmdb: bool) -> set[int]:
    return {scale for scale in SCALES if (out / place(scale, as_lmdb)).exists()}


def _check_outputs(sources: list[Path], outputs: list[Path], force: bool) -> None:
    for output in outputs:
        if any(real(source).is_relative_to(real(output)) for source in sources):
            raise UserError(f"{output} holds a source and would be replaced. Use another --out.")
    if not force and (taken := [str(output) for output in outputs if output.exists()]):
        raise UserError(f"Already there: {some(taken)}. Pass --force to replace, or another --out.")


def _find(sources: list[Path], out: Path, outcome: Outcome) -> list[Path]:
    """A set that was prepared inside a source folder is not more photos."""
    files: dict[Path, Path] = {}
    reduced: dict[Path, None] = {}
    truth, inputs = real(out / TRUTH), real(out / INPUTS)
    for source in sources:
        may_hold_truth = not real(source).is_relative_to(truth)
        for file in find_pictures(source, outcome.passed_over):
            original, folders = real(file), file.relative_to(source).parts[:-1]
            if may_hold_truth and original.is_relative_to(truth):
                if out / TRUTH in outcome.outputs:
                    raise UserError(
                        f"{out / TRUTH} lies in {source} and would be replaced. Use another --out."
                    )
            elif INPUTS in folders:
                reduced[source.joinpath(*folders[: folders.index(INPUTS) + 1])] = None
            elif original.is_relative_to(inputs) and not real(source).is_relative_to(inputs):
                reduced[file.parent] = None  # reached through a link
            else:
                files.setdefault(original, file)
    outcome.passed_over += [f"Passed over {folder}: it holds reduced inputs." for folder in reduced]
    if not files:
        raise none_found(sources, outcome.passed_over)
    return list(files.values())


def _name(files: list[Path], as_lmdb: bool) -> dict[Path, str]:
    names = Names()
    # Stock BasicSR cuts an LMDB key at its first dot or space, and reads only ASCII.
    return {
        file: names.claim(re.sub(r"[^A-Za-z0-9_-]", "_", file.stem) if as_lmdb else file.stem)
        for file in files
    }


def _write(names: dict[Path, str], paths: dict[int, Path], as_lmdb: bool, outcome: Outcome) -> None:
    threads, kind = min(os.cpu_count() or 1, MAX_THREADS), LmdbStore if as_lmdb else FolderStore
    with ExitStack() as stack:
        stores = {s: kind(path) for s, path in paths.items()}
        for store in stores.values():
            stack.enter_context(closing(store))
        pool = stack.enter_context(background(threads))
        results = ahead(pool, lambda f: convert(f, names[f], list(paths), as_lmdb), names, threads)
        for file, result in zip(tqdm(names, unit="image"), results, strict=True):
            try:
                entries, notes = result.result()
            except UserError as error:
                outcome.failures.append(str(error))
                continue
            for s, store in stores.items():
                store.add(entries[s])
            for note in notes:
                outcome.notes.setdefault(note, []).append(str(file))
            outcome.written += 1


def _publish(scratch: Path, out: Path, places: list[str]) -> None:
    """All the old parts leave before a new one comes, so even a kill cannot mix two sets."""
    old = [part for part in places if os.path.lexists(out / part)]
    moves = [(out / part, scratch / "replaced" / part) for part in old]
    moves += [(scratch / part, out / part) for part in places]
    with ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
