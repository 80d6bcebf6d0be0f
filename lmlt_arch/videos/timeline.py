"""The frames that are to be upscaled: deinterlaced, cut to a span, and from any of them on."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain, dropwhile, takewhile
from typing import Any

from lmlt_arch.videos.colours import ToRgb
from lmlt_arch.videos.deinterlacing import Deinterlacing
from lmlt_arch.videos.pyav import failing_as
from lmlt_arch.videos.reading import Video
from lmlt_arch.videos.times import Span

_WARM_UP_SECONDS = 1  # after which frames and times are those of a reading from the start
_STILL_SECONDS = 0.1  # a span that would be blank for longer starts with the frame before it


@dataclass(frozen=True)
class Frame:
    image: Any  # as it was decoded
    start: int  # in the output's ticks
    duration: int
    faults: dict[str, int]  # of the video, up to here


@dataclass(frozen=True)
class Bookmark:
    """Identifies a frame, so that another run can go on after it."""

    start: int
    checksum: int
    faults: dict[str, int]


@dataclass(frozen=True)
class Timeline:
    video: Video
    deinterlacing: Deinterlacing
    span: Span

    @property
    def tick(self) -> Fraction:
        return self.deinterlacing.tick

    @property
    def seconds(self) -> float:
        end = min(self.span.end, self.video.start + self.video.seconds)
        return max(float(end - max(self.span.start, self.video.start)), 0)

    def seconds_before(self, start: int) -> float:
        return float(start * self.tick - max(self.span.start, self.video.start))

    def share_before(self, frame: Frame) -> float:
        return self.seconds_before(frame.start) / self.seconds if self.seconds else 0

    def bookmark(self, frame: Frame) -> Bookmark:
        pixels = ToRgb(self.video.properties)(frame.image)
        return Bookmark(frame.start, zlib.crc32(pixels.tobytes()), frame.faults)

    def frames(self) -> Iterator[Frame]:
        """Yields all the frames of the span."""
        frames = self._from(self.span.start)
        before = None
        first = next(frames, None)
        while first and first.start * self.tick < self.span.start:
            self.video.faults.clear()
            before = first
            first = next(frames, None)
        if before:
            start = math.ceil(self.span.start / self.tick)
            end = first.start if first else before.start + before.duration
            if (end - start) * self.tick > _STILL_SECONDS:
                frames = chain([first] if first else [], frames)
                first = replace(before, start=start, duration=end - start, faults={})
        if first:
            yield from self._until_the_end(chain([first], frames))

    def frames_after(self, bookmark: Bookmark) -> Iterator[Frame]:
        """Finds the frame by a seek. If that gives another one, it reads up to there again."""

        def from_the_bookmark(frames: Iterator[Frame]) -> Iterator[Frame]:
            return dropwhile(lambda frame: frame.start < bookmark.start, frames)

        by_a_seek = self._until_the_end(self._from(bookmark.start * self.tick))
        for frames in map(from_the_bookmark, (by_a_seek, self.frames())):
            found = next(frames, None)
            if found and replace(self.bookmark(found), faults=bookmark.faults) == bookmark:
                break
        self.video.faults = Counter(bookmark.faults)
        return chain([found], frames) if found and found.start > bookmark.start else frames

    def _from(self, time: Fraction | float) -> Iterator[Frame]:
        last = -math.inf
        with failing_as(f"Cannot deinterlace {self.video.path}"):
            for image in self.deinterlacing.apply(self.video.frames(time - _WARM_UP_SECONDS)):
                ticks = image.time_base / self.tick
                start = round(image.pts * ticks)
                if start > last:  # two chains of filters may overlap where they meet
                    last = start
                    duration = max(round(image.duration * ticks), 1)
                    yield Frame(image, start, duration, dict(self.video.faults))

    def _until_the_end(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        end = self.span.end / self.tick
        for frame in takewhile(lambda frame: frame.start < end, frames):
            is_cut = (frame.start + frame.duration - end) * self.tick > _STILL_SECONDS
            yield replace(frame, duration=math.ceil(end) - frame.start) if is_cut else frame
