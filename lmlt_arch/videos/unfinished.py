"""Keeps the encoded frames of a video on disk until it is whole, so that a run can be resumed.

They lie in a folder beside the output. `frames.bin` only grows. `state.json` says what they were
made from, and how much of that file is safely on disk.
"""

import glob
import json
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import IO, Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import clear_leftovers, file_lock, write_atomically
from lmlt_arch.videos.encoding import CodedFrame, Encoder, Encoding
from lmlt_arch.videos.timeline import Bookmark, Frame

SAVE_SECONDS = 50
_NAME_BYTES = 200  # of the output's name, so that ours stay within a file system's limit
_HEADER = struct.Struct("<qq?I")  # start, duration, whether it is a keyframe, and size
_CHECKSUM = struct.Struct("<I")
_NETWORK_TOLERANCE = 2  # levels, since another device may go on with the work


@dataclass(frozen=True)
class Fingerprint:
    """All that the frames depend on."""

    settings: dict[str, str]  # by the words that a message uses for them
    network_sample: list[int]  # some of its output, which shows changes to its options and code

    def differences(self, other: "Fingerprint") -> list[str]:
        names = [name for name, value in self.settings.items() if other.settings.get(name) != value]
        pairs = zip(self.network_sample, other.network_sample, strict=False)
        if not names and any(abs(ours - theirs) > _NETWORK_TOLERANCE for ours, theirs in pairs):
            return ["network"]
        return names


class Unfinished:
    """The saved frames of one output."""

    def __init__(self, folder: Path, fingerprint: Fingerprint) -> None:
        self.folder = folder
        self.fingerprint = fingerprint
        self.frames_file = folder / "frames.bin"
        self.state_file = folder / "state.json"
        self.size = 0  # in bytes
        self.bookmark: Bookmark | None = None  # of the last frame
        self.differences: list[str] = []  # from the fingerprint of what the folder holds
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # then it holds nothing
            state = json.loads(self.state_file.read_bytes())
            if self.frames_file.stat().st_size >= state["size"]:
                self.differences = fingerprint.differences(Fingerprint(**state["fingerprint"]))
                self.bookmark = Bookmark(**state["bookmark"])
                self.size = state["size"]

    def save(self, file: IO[bytes], bookmark: Bookmark) -> None:
        file.flush()
        os.fsync(file.fileno())
        state = {
            "fingerprint": asdict(self.fingerprint),
            "size": file.tell(),
            "bookmark": asdict(bookmark),
        }
        write_atomically(self.state_file, json.dumps(state).encode())
        self.size = file.tell()
        self.bookmark = bookmark

    def frames(self) -> Iterator[CodedFrame]:
        """Yields the frames in the order of decoding."""
        with self.frames_file.open("rb") as file:
            for header in self._headers(file):
                start, duration, is_keyframe, size = _HEADER.unpack(header)
                data = file.read(size)
                if file.read(_CHECKSUM.size) != _checksum(header, data):
                    raise _Corrupt
                yield CodedFrame(data, start, duration, is_keyframe)

    def starts(self) -> Iterator[int]:
        """Yields only their times, which is quick."""
        with self.frames_file.open("rb") as file:
            for header in self._headers(file):
                start, _, _, size = _HEADER.unpack(header)
                file.seek(size + _CHECKSUM.size, os.SEEK_CUR)
                yield start

    def _headers(self, file: IO[bytes]) -> Iterator[bytes]:
        while file.tell() + _HEADER.size < self.size:
            yield file.read(_HEADER.size)
        if file.tell() != self.size:
            raise _Corrupt

    def remove(self) -> None:
        self.bookmark = None
        self.state_file.unlink(missing_ok=True)
        self.frames_file.unlink(missing_ok=True)
        clear_leftovers(self.folder)
        with suppress(OSError):  # it holds something of the user's
            self.folder.rmdir()


class _Corrupt(Exception):
    pass


def _checksum(header: bytes, data: bytes) -> bytes:
    return _CHECKSUM.pack(zlib.crc32(data, zlib.crc32(header)))


@contextmanager
def unfinished_work(
    target: Path, fingerprint: Fingerprint, note: Callable[[str], None]
) -> Iterator[Unfinished]:
    """Yields the work with this fingerprint, and removes only that if the block succeeds."""
    name = os.fsencode(target.name)[:_NAME_BYTES].decode(errors="ignore") + ".unfinished"
    target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(file_lock(target.with_name(f".{name}.lock")))
        except TimeoutError:
            raise UserError(f"Cannot write {target}: another command is writing it.") from None
        work = _find(target.with_name(name), fingerprint, note)
        try:
            yield work
        except _Corrupt:
            work.remove()
            raise UserError(
                f"The frames in {work.folder} were corrupt, and are removed. Run the command again."
            ) from None
        except BaseException:
            if work.bookmark:
                note(
                    f"{work.folder} keeps the finished frames. The same command goes on from there."
                )
            else:
                work.remove()
            raise
        work.remove()


def _find(first: Path, fingerprint: Fingerprint, note: Callable[[str], None]) -> Unfinished:
    folders = sorted(filter(Path.is_dir, first.parent.glob(f"{glob.escape(first.name)}*")))
    found = [Unfinished(folder, fingerprint) for folder in folders]
    others = {each.folder: each.differences for each in found if each.differences}
    for folder, differences in others.items():
        note(
            f"{folder} is not used, as it differs in its {' and '.join(differences)}. "
            "Delete it unless you want to finish that run."
        )
    for each in found:
        if each.bookmark and not each.differences:
            return each
    names = (first if number == 1 else Path(f"{first}-{number}") for number in count(1))
    return Unfinished(next(folder for folder in names if folder not in others), fingerprint)


class Recorder:
    """Encodes frames into the unfinished work. To save them, it starts the encoder afresh."""

    def __init__(
        self, work: Unfinished, encoding: Encoding, bookmark_of: Callable[[Frame], Bookmark]
    ) -> None:
        self.work = work
        self.encoding = encoding
        self.bookmark_of = bookmark_of
        work.folder.mkdir(exist_ok=True)
        if not work.bookmark:
            work.state_file.unlink(missing_ok=True)  # it would fit again, once the file has grown
        work.frames_file.touch()
        self.file = work.frames_file.open("r+b")
        self.file.truncate(work.size)
        self.file.seek(work.size)
        self.encoder: Encoder | None = None
        self.last: Frame | None = None
        self.saved_at = time.monotonic()

    def add(self, frame: Frame, image: Any) -> None:
        """`image` is the upscaled frame, in the encoder's format."""
        self.encoder = self.encoder or Encoder(self.encoding)
        self._write(self.encoder.encode(image, frame.start, frame.duration))
        self.last = frame
        if time.monotonic() - self.saved_at >= SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self.encoder and self.last:
            self._write(self.encoder.flush())
            self.encoder = None
            self.work.save(self.file, self.bookmark_of(self.last))
            self.saved_at = time.monotonic()

    def _write(self, frames: list[CodedFrame]) -> None:
        for frame in frames:
            header = _HEADER.pack(frame.start, frame.duration, frame.is_keyframe, len(frame.data))
            self.file.writelines([header, frame.data, _checksum(header, frame.data)])

    def close(self) -> None:
        with suppress(OSError):  # what was not saved is of no use
            self.file.close()
