"""The times of packets and frames: parts of a video, and the mending of wrong times."""

import math
import statistics
from collections import deque
from collections.abc import Iterator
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


def move(packet: Any, ticks: int) -> None:
    """Makes a packet so much later."""
    if packet.pts is not None:
        packet.pts += ticks
    if packet.dts is not None:
        packet.dts += ticks


def without_wrong_guesses(frames: Iterator[Any]) -> Iterator[Any]:
    """Moves the frames whose times disagree with those on both sides, given their durations.

    An MPEG program stream states only some times, and FFmpeg may misplace a group of small frames.
    """
    waiting: deque[Any] = deque()
    # By how much each frame starts later than the durations before it add up to.
    offsets: deque[int] = deque(maxlen=2 * _NEIGHBOURS + 1)
    elapsed = 0

    def released() -> Any:
        own = len(offsets) - len(waiting)
        reach = min(own, len(waiting) - 1)  # with as many on each side, real gaps stay as they are
        error = offsets[own] - statistics.median_low(list(offsets)[own - reach : own + reach + 1])
        frame = waiting.popleft()
        if abs(error) >= 0.9 * frame.duration:
            frame.pts -= error
        return frame

    for frame in frames:
        waiting.append(frame)
        offsets.append(frame.pts - elapsed)
        elapsed += frame.duration
        if len(waiting) > _NEIGHBOURS:
            yield released()
    while waiting:
        yield released()
