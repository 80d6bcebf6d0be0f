"""Imports PyAV, or says how to install it. Take `av` from here."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lmlt_arch.common.errors import UserError, first_line, require

av: Any = require("av", "video")
# swscale's flags, which PyAV names only from version 18.
_LANCZOS = 0x200
_FULL_CHROMA = 0x6000
_ACCURATE_ROUNDING = 0x40000
# Without these, FFmpeg's fast paths shift colours by a level or two, and repeat each chroma sample.
EXACT = _LANCZOS | _FULL_CHROMA | _ACCURATE_ROUNDING


@contextmanager
def _logging_at(level: int) -> Iterator[None]:
    before = av.logging.get_level()
    av.logging.set_level(level)
    try:
        yield
    finally:
        av.logging.set_level(before)


@contextmanager
def with_logged_cause() -> Iterator[None]:
    """Raises FFmpeg's errors with what it logged, which says far more than their codes do."""
    skips_repeats = av.logging.get_skip_repeated()
    av.logging.set_skip_repeated(False)
    try:
        with _logging_at(av.logging.ERROR), av.logging.Capture() as lines:
            yield
    except av.FFmpegError as error:
        causes = dict.fromkeys(text.strip().rstrip(".") for _, _, text in lines[:3])
        raise ValueError(". ".join(causes) or error.strerror) from None
    finally:
        av.logging.set_skip_repeated(skips_repeats)


def _summaries(container: Any) -> list[str]:
    with _logging_at(av.logging.INFO):  # the description comes as log lines
        whole = container.dumps_format()
    return re.split(r"^ +Stream #0:", whole, flags=re.MULTILINE)[1:]


def summary_of(stream: Any) -> str:
    """Returns FFmpeg's description of a stream, which has facts that PyAV does not expose."""
    about_each = _summaries(stream.container)
    return next(text for text in about_each if re.match(rf"{stream.index}\D", text))


def count_streams(container: Any) -> int:
    """Counts also those that appeared after the file was opened, which PyAV does not read."""
    return len({re.split(r"\D", text)[0] for text in _summaries(container)})


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        raise UserError(
            f"{what}: {getattr(error, 'strerror', None) or first_line(error)}."
        ) from None
