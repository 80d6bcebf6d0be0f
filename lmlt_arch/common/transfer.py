"""Transfers one file over HTTP, and resumes it across attempts and across runs."""

import re
from collections.abc import Callable
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter
from tqdm import tqdm
from urllib3 import Retry

from lmlt_arch.common.errors import DownloadFailed, first_line
from lmlt_arch.common.files import check_space

# This covers a request until its reply starts. `transfer` resumes a reply that breaks off.
RETRY = Retry(
    total=5,
    backoff_factor=1,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    retry_after_max=600,
    raise_on_status=False,
)
TIMEOUTS = (15, 60)  # seconds to connect, and to wait for more of a reply
FRUITLESS_REPLIES = 5  # in a row, before giving up


def transfer(url: str, part: Path, copies: int, is_intact: Callable[[Path], bool]) -> bool:
    """Appends the rest of the file to `part`, and returns whether the whole is intact.

    The disk must have room for `copies` of the file.
    """
    fruitless = 0
    with requests.Session() as session:
        session.mount(url, HTTPAdapter(max_retries=RETRY))
        while fruitless < FRUITLESS_REPLIES:
            before = _size(part)
            try:
                reply = session.get(url, headers=_headers(before), stream=True, timeout=TIMEOUTS)
                if not (before and reply.status_code == 416):  # 416: nothing follows the part
                    reply.raise_for_status()
            except requests.RequestException as error:
                cause = first_line(error)
                break
            try:
                with reply:
                    length = _append(reply, part, copies) if reply.ok else before
                if is_intact(part):
                    return True
                if length == before == _size(part):  # the server has no more to send
                    return False
                cause = "the reply ended early, or fails its checksum."
            except requests.RequestException as error:
                cause = first_line(error)
            fruitless = 0 if _size(part) > before else fruitless + 1
    kept = f" Run it again to go on from {_size(part) / 1e6:,.1f} MB." if _size(part) else ""
    raise DownloadFailed(f"Cannot download {url}: {cause}{kept}")


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _headers(start: int) -> dict[str, str]:
    return {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})


def _append(reply: requests.Response, part: Path, copies: int) -> int:
    """Appends the bytes that lie past the end of `part`, and returns where the reply ended.

    So a server that ignores the range, or sends a short error page, costs none of the part.
    """
    if reply.headers.get("Content-Type", "").startswith("text/html"):
        raise requests.RequestException("the server sends a web page in its place.")
    have = _size(part)
    stated = re.match(r"bytes (\d+)", reply.headers.get("Content-Range", ""))
    position = 0
    if reply.status_code == 206:
        position = int(stated[1]) if stated else have
    if position > have:
        raise requests.RequestException("the server sends another range than it was asked for.")
    total = position + int(reply.headers.get("Content-Length", 0))
    check_space(part.parent, copies * total - have, part.name)
    bar = tqdm(total=total or None, initial=position, unit="B", unit_scale=True)
    with part.open("ab") as file, bar:
        for chunk in reply.iter_content(1 << 16):
            file.write(chunk[max(have - position, 0) :])
            position += len(chunk)
            bar.update(len(chunk))
    return position
