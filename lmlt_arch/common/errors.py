"""Faults that the user can put right."""

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """Its message names the cause. The command prints it without a traceback."""


class MissingLibrary(UserError, ImportError):
    pass


def nearest(word: object, choices: Iterable[str]) -> str:
    """A sentence that points at the choice closest to a mistyped word, or lists the choices."""
    spellings = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(str(word).lower(), spellings, n=1):
        return f"Did you mean {spellings[close[0]]}?"
    return f"Choose from: {', '.join(spellings.values())}."


def first_line(error: BaseException) -> str:
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # torch colours some of its messages
    return text.strip().partition("\n")[0] or type(error).__name__


def require(module: str, extra: str) -> ModuleType:
    """Import a package that only one of our extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, from the `{extra}` extra of lmlt-arch. "
            f"Run: pip install {module.partition('.')[0]}"
        ) from None
