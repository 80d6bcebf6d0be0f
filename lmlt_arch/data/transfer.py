"""One file over HTTP, in as many attempts and runs as it takes."""

import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import requests
import urllib3
from tqdm import tqdm

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.files import check_space

PAUSES = (1, 2, 4, 8, 15)  # seconds before each retry. One that gains bytes starts them afresh
LONGEST_PAUSE = 600  # that a server may ask for
_PASSING = (408, 429, 500, 502, 503, 504)
_CHUNK, _TIMEOUT = 1 << 16, 60

Check = Callable[[Path], bool]


class _TryAgain(requests.RequestException):
    pass


def transfer(url: str, part: Path, copies: int, is_intact: Check) -> bool:
    """Completes `part`, and returns whether it is intact. It never loses bytes of it.

    There must be room for `copies` of it, as an archive is unpacked too.
    """
    pauses, best = iter(PAUSES), _size(part)
    while True:
        try:
            return _attempt(url, part, copies, is_intact)
        except requests.RequestException as error:
            if _size(part) > best:
                pauses, best = iter(PAUSES), _size(part)
            pause, asked, cause = next(pauses, None), _retry_after(error), first_line(error)
            if asked:
                cause += f" It asks for a pause of {asked:,.0f} s."
            if not _may_pass(error) or pause is None or asked > LONGEST_PAUSE:
                kept = f" Run it again to go on from {best / 1e6:,.1f} MB." if best else ""
                raise UserError(f"Cannot download {url}: {cause}{kept}") from None
            print(f"Trying {url} again in {max(pause, asked):.0f} s: {cause}", file=sys.stderr)
            time.sleep(max(pause, asked))


def _may_pass(error: Exception) -> bool:
    kinds = requests.exceptions
    passing = (_TryAgain, kinds.ConnectionError, kinds.ChunkedEncodingError, kinds.Timeout)
    return isinstance(error, passing)


def _retry_after(error: requests.RequestException) -> float:
    with suppress(urllib3.exceptions.InvalidHeader):
        if error.response is not None:
            return urllib3.Retry().parse_retry_after(error.response.headers.get("Retry-After", "0"))
    return 0


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _attempt(url: str, part: Path, copies: int, is_intact: Check) -> bool:
    """A part that fails its check is only taken for wrong once the server has no more to send."""
    have = _size(part)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
        if have and response.status_code == 416:  # nothing lies past it
            return is_intact(part)
        if response.status_code in _PASSING:
            raise _TryAgain(f"the server answers {response.status_code}.", response=response)
        response.raise_for_status()
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise _TryAgain("the server sends a web page in its place.", response=response)
        stated = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if stated and int(stated[1]) != have:
            raise _TryAgain("the server sends another range than it was asked for.")
        if have and response.status_code != 206:
            if (length := _start_again(response, part, copies, is_intact)) is None:
                return True
            is_all = length == have
        else:
            _append(response, part, copies)
            is_all = bool(stated and _size(part) >= int(stated[2]))
    if (is_all or not stated) and is_intact(part):
        return True
    if is_all:
        return False
    raise _TryAgain("the reply ended early, or fails its checksum.")


def _append(response: requests.Response, part: Path, copies: int) -> None:
    have = _size(part)
    total = have + int(response.headers.get("Content-Length", 0))
    check_space(part.parent, copies * total - have, os.path.basename(response.url))
    with (
        part.open("ab") as file,
        tqdm(total=total or None, initial=have, unit="B", unit_scale=True) as bar,
    ):
        for chunk in response.iter_content(_CHUNK):
            bar.update(file.write(chunk))


def _start_again(
    response: requests.Response, part: Path, copies: int, is_intact: Check
) -> int | None:
    """A reply that ignores the range may be the file, or an error. So it is kept apart at first.

    Returns its length, or None if it was the intact file.
    """
    reply, have = part.with_name(f"{part.name}.again"), _size(part)
    reply.write_bytes(b"")
    try:
        _append(response, reply, copies)
        if is_intact(reply):
            reply.replace(part)
            return None
        return _size(reply)
    finally:
        if _size(reply) > have and _start_of(reply, have) == _start_of(part, have):
            reply.replace(part)
        reply.unlink(missing_ok=True)


def _start_of(file: Path, limit: int) -> bytes:
    with file.open("rb") as opened:
        return opened.read(min(limit, _CHUNK))
