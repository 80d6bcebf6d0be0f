"""Errors that the user can put right, and the parts of their messages."""

import difflib
import importlib
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

USER_CODE_PATHS: set[Path] = set()  # the files and folders that were imported for the user


class UserError(ValueError):
    """An error whose message names the cause. A command prints it without a traceback."""


class MissingLibrary(UserError, ImportError):
    pass


class DownloadFailed(UserError):
    """The host did not deliver the file, so another may."""


def suggestion(word: object, choices: Iterable[str]) -> str:
    """Returns a sentence that names the choice closest to a mistyped word, or lists them all."""
    spellings = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(word).lower(), spellings, n=1)
    if close:
        return f"Did you mean {spellings[close[0]]}?"
    return f"Choose from: {', '.join(spellings.values())}."


def first_few(names: Iterable[object], shown: int = 3) -> str:
    """Returns a list such as "a, b, c and 5 more"."""
    texts = list(map(str, names))
    more = f" and {len(texts) - shown:,} more" if len(texts) > shown else ""
    return ", ".join(texts[:shown]) + more


def first_line(error: BaseException) -> str:
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # torch colours some of its messages
    return text.strip().partition("\n")[0] or type(error).__name__


def root_cause(error: BaseException) -> str:
    """Returns the first error of a chain. Compilers wrap theirs in others that say little."""
    inner = getattr(error, "inner_exception", None) or error.__cause__
    return root_cause(inner) if inner else first_line(error)


def is_user_code(file: str | None) -> bool:
    return file is not None and any(_is_inside(file, path) for path in USER_CODE_PATHS)


@cache  # each search for a user's class asks this of thousands of imported modules
def _is_inside(file: str, path: Path) -> bool:
    return Path(file).is_relative_to(path)


def user_traceback(error: BaseException) -> str | None:
    """Returns the traceback from the user's first frame on, or None if it has no such frame."""
    start = error.__traceback__
    while start and not is_user_code(start.tb_frame.f_code.co_filename):
        start = start.tb_next
    unparsed = isinstance(error, SyntaxError) and is_user_code(error.filename)
    from_worker = any(f'File "{path}' in str(error) for path in USER_CODE_PATHS)
    if not (start or unparsed or from_worker):
        return None
    return "".join(traceback.format_exception(type(error), error, start)).rstrip()


def cause_of(error: BaseException) -> str:
    """Returns the traceback if it runs through the user's code, and otherwise one line."""
    shown = user_traceback(error)
    if shown:
        return f"\n{shown}"
    # From a loader's worker, the key arrives at the end of a whole traceback.
    key = re.search(r"'(\w+)'\s*$", str(error))
    if isinstance(error, KeyError) and key:
        return f"it needs the key {key[1]}, which is not set."
    return first_line(error)


@contextmanager
def as_user_error(where: str) -> Iterator[None]:
    """Turns any exception into a UserError. Other people's constructors raise what they like."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{where}: {cause_of(error)}") from None


@contextmanager
def error_context(subject: object) -> Iterator[None]:
    """Puts the file or key that a UserError is about in front of its message."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{subject}:\n  " + str(error).replace("\n", "\n  ")) from None


def require(module: str, extra: str) -> ModuleType:
    """Imports a package that only one of our extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, from the `{extra}` extra of lmlt-arch. "
            f"Run: pip install {module.partition('.')[0]}"
        ) from None
