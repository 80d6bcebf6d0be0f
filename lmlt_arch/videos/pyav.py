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


def summary_of(stream: Any) -> str:
    """Returns FFmpeg's description of a stream, which has facts that PyAV does not expose."""
    before = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)  # the description comes as log lines
    try:
        whole = stream.container.dumps_format()
    finally:
        av.logging.set_level(before)
    about_each = re.split(r"^ +Stream #0:", whole, flags=re.MULTILINE)[1:]
    return next(text for text in about_each if re.match(rf"{stream.index}\D", text))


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
