"""The times of packets and frames: parts of a video, and the mending of wrong times."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

_NEIGHBOURS = 20  # on each side of a frame: more than a group of pictures on a DVD


@dataclass(frozen=True)
class Span:
    """A part of a video, in seconds of its own clock. The end is not included."""

    start: Fraction | float = -math.inf
    end: Fraction | float = math.inf


WHOLE = Span()


def time_of(packet: Any) -> Fraction | None:
    """Returns when a packet starts, in seconds."""
    ticks = packet.dts if packet.pts is None else packet.pts
    return None if ticks is None else ticks * packet.time_base


def move(item: Any, ticks: int) -> None:
    """Makes a packet or a frame so much later."""
    if item.pts is not None:
        item.pts += ticks
    if item.dts is not None:
        item.dts += ticks


class _Mender:
    """Moves the frames or packets whose times disagree with those on both sides.

    An MPEG program stream states only some times, and FFmpeg misplaces some of the others.
    """

    def __init__(self) -> None:
        self.waiting: deque[Any] = deque()
        # By how much each starts later than the durations before it add up to.
        self.offsets: deque[int] = deque(maxlen=2 * _NEIGHBOURS + 1)
        self.elapsed = 0

    def add(self, item: Any) -> list[Any]:
        if item.pts is None or not item.duration:
            return [*self.flush(), item]
        self.waiting.append(item)
        self.offsets.append(item.pts - self.elapsed)
        self.elapsed += item.duration
        return [self._next()] if len(self.waiting) > _NEIGHBOURS else []

    def flush(self) -> list[Any]:
        items = [self._next() for _ in range(len(self.waiting))]
        self.offsets.clear()
        return items

    def _next(self) -> Any:
        offsets = list(self.offsets)
        own = len(offsets) - len(self.waiting)
        reach = min(own, len(self.waiting) - 1)  # with as many on each side, real gaps stay
        error = offsets[own] - statistics.median_low(offsets[own - reach : own + reach + 1])
        item = self.waiting.popleft()
        if abs(error) >= 0.9 * item.duration:
            move(item, -error)
        return item


def with_mended_frames(frames: Iterable[Any]) -> Iterator[Any]:
    mender = _Mender()
    for frame in frames:
        yield from mender.add(frame)
    yield from mender.flush()


def with_mended_sound(packets: Iterable[Any]) -> Iterator[Any]:
    """The packets of other streams pass unchanged, and a little earlier."""
    menders: defaultdict[int, _Mender] = defaultdict(_Mender)
    for packet in packets:
        if packet.stream.type == "audio":
            yield from menders[packet.stream.index].add(packet)
        else:
            yield packet
    for mender in menders.values():
        yield from mender.flush()
