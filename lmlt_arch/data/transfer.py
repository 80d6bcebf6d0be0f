"""One file over HTTP, in as many attempts and runs as it takes."""

import os
import sys
import time
from pathlib import Path

import requests
from tqdm import tqdm

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.common.files import check_space

PAUSES = (1, 2, 4, 8, 15)  # seconds before each retry. One that gains bytes starts them afresh
_PASSING = (408, 429, 500, 502, 503, 504)
_CHUNK, _TIMEOUT = 1 << 16, 60


class _Busy(requests.RequestException):
    pass


def transfer(url: str, part: Path, copies: int) -> None:
    """Completes `part`. There must be room for `copies` of it, as an archive is unpacked too."""
    pauses, best = iter(PAUSES), _size(part)
    while True:
        try:
            return _attempt(url, part, copies)
        except requests.RequestException as error:
            if _size(part) > best:
                pauses, best = iter(PAUSES), _size(part)
            if not _may_pass(error) or (pause := next(pauses, None)) is None:
                kept = f" Run it again to go on from {_size(part) / 1e6:,.1f} MB." * bool(
                    _size(part)
                )
                raise UserError(f"Cannot download {url}: {first_line(error)}{kept}") from None
            print(f"Trying {url} again in {pause} s: {first_line(error)}", file=sys.stderr)
            time.sleep(pause)


def _may_pass(error: Exception) -> bool:
    kinds = requests.exceptions
    passing = (_Busy, kinds.ConnectionError, kinds.ChunkedEncodingError, kinds.Timeout)
    return isinstance(error, passing)


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _attempt(url: str, part: Path, copies: int) -> None:
    have = _size(part)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
        if have and response.status_code == 416:  # nothing lies past it: the checksum will tell
            return
        if response.status_code in _PASSING:
            raise _Busy(f"the server answers {response.status_code}.")
        response.raise_for_status()
        start = have if response.status_code == 206 else 0  # some servers ignore the range
        total = start + int(response.headers.get("Content-Length", 0))
        check_space(part.parent, copies * total - have, os.path.basename(url))
        with (
            part.open("ab" if start else "wb") as file,
            tqdm(total=total or None, initial=start, unit="B", unit_scale=True) as bar,
        ):
            for chunk in response.iter_content(_CHUNK):
                bar.update(file.write(chunk))
    if _size(part) < total:  # urllib3 before version 2 does not notice
        raise requests.ConnectionError("the connection closed early.")
