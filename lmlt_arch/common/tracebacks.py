"""Telling the user's own code from the rest, and showing where it failed."""

import traceback
from pathlib import Path

THEIR_PLACES: set[Path] = set()  # the files and folders that were imported for them


def is_theirs(file: str | None) -> bool:
    return file is not None and any(Path(file).is_relative_to(place) for place in THEIR_PLACES)


def their_traceback(error: BaseException) -> str | None:
    """From their first frame on. None where their code had no part in it."""
    start = error.__traceback__
    while start and not is_theirs(start.tb_frame.f_code.co_filename):
        start = start.tb_next
    unparsed = isinstance(error, SyntaxError) and is_theirs(error.filename)
    from_worker = any(f'File "{place}' in str(error) for place in THEIR_PLACES)
    if not (start or unparsed or from_worker):
        return None
    return "".join(traceback.format_exception(type(error), error, start)).rstrip()
