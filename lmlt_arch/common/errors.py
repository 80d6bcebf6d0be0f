"""Faults that the user can put right."""

import difflib
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

from lmlt_arch.common.tracebacks import user_traceback


class UserError(ValueError):
    """Its message names the cause. The command prints it without a traceback."""


class MissingLibrary(UserError, ImportError):
    pass


def suggestion(word: object, choices: Iterable[str]) -> str:
    """A sentence that points at the choice closest to a mistyped word, or lists the choices."""
    spellings = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(str(word).lower(), spellings, n=1):
        return f"Did you mean {spellings[close[0]]}?"
    return f"Choose from: {', '.join(spellings.values())}."


def first_line(error: BaseException) -> str:
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # torch colours some of its messages
    return text.strip().partition("\n")[0] or type(error).__name__


def root_cause(error: BaseException) -> str:
    """A line on the first error of a chain. Compilers wrap theirs in others that say little."""
    while inner := getattr(error, "inner_exception", None) or error.__cause__:
        error = inner
    return first_line(error)


def cause_of(error: BaseException) -> str:
    """The traceback, where it runs through the user's code, and otherwise a line."""
    if shown := user_traceback(error):
        return f"\n{shown}"
    # A loader's worker hands on its whole traceback as text.
    if isinstance(error, KeyError) and (key := re.search(r"'(\w+)'\s*$", str(error))):
        return f"it needs the key {key[1]}, which is not set."
    return first_line(error)


@contextmanager
def as_user_error(where: str) -> Iterator[None]:
    """Other people's constructors refuse arguments with any exception they like."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{where}: {cause_of(error)}") from None


@contextmanager
def error_context(subject: object) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{subject}:\n  " + str(error).replace("\n", "\n  ")) from None


def require(module: str, extra: str) -> ModuleType:
    """Import a package that only one of our extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, from the `{extra}` extra of lmlt-arch. "
            f"Run: pip install {module.partition('.')[0]}"
        ) from None
