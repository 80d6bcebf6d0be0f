"""Telling the user's own code from the rest, and showing where it failed."""

import traceback
from pathlib import Path

USER_CODE_PATHS: set[Path] = set()  # the files and folders that were imported for them


def is_user_code(file: str | None) -> bool:
    return file is not None and any(Path(file).is_relative_to(place) for place in USER_CODE_PATHS)


def user_traceback(error: BaseException) -> str | None:
    """From their first frame on. None where their code had no part in it."""
    start = error.__traceback__
    while start and not is_user_code(start.tb_frame.f_code.co_filename):
        start = start.tb_next
    unparsed = isinstance(error, SyntaxError) and is_user_code(error.filename)
    from_worker = any(f'File "{place}' in str(error) for place in USER_CODE_PATHS)
    if not (start or unparsed or from_worker):
        return None
    return "".join(traceback.format_exception(type(error), error, start)).rstrip()
