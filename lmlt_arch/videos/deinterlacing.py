"""Makes progressive frames of interlaced or telecined ones, with FFmpeg's filters."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, groupby, pairwise
from typing import Any

from lmlt_arch.videos.filters import filtered
from lmlt_arch.videos.formats import FIELDS, MATCH, OFF, TELECINE
from lmlt_arch.videos.properties import BT709, LIMITED, RGB, coding_of
from lmlt_arch.videos.pyav import EXACT

CYCLE = 5  # frames of video, which hold four of film
_FILM_TICK = Fraction(1, 120_000)  # a frame lasts a whole number of these, at 23.976 and at 24
_LONGEST_FILLED_SECONDS = 1  # a longer gap in a telecined film stays a gap
_END: Any = object()


@dataclass(frozen=True)
class Deinterlacing:
    method: str
    order: str  # of the fields: tff, bff, or auto to believe the frames' flags
    source_rate: Fraction
    source_tick: Fraction
    first_frame_time: Fraction  # from which the cycles of telecine are counted
    source_is_deep: bool

    @property
    def keeps_depth(self) -> bool:
        """Whether it leaves the frames more than 8 bits, which `fieldmatch` does not take."""
        return self.source_is_deep and self.method not in (TELECINE, MATCH)

    @property
    def rate(self) -> Fraction:
        factors = {FIELDS: Fraction(2), TELECINE: Fraction(CYCLE - 1, CYCLE)}
        return self.source_rate * factors.get(self.method, 1)

    @property
    def tick(self) -> Fraction:
        """A unit of time that is fine enough for the resulting frames."""
        ticks = {FIELDS: self.source_tick / 2, TELECINE: _FILM_TICK}
        return ticks.get(self.method, self.source_tick)

    def apply(self, frames: Iterable[Any]) -> Iterator[Any]:
        """Each result depends only on the frames near it, so reading may start anywhere."""
        if self.method == OFF:
            yield from frames
            return
        for run in self._runs(in_planar_yuv(frame, self.keeps_depth) for frame in frames):
            if self.method == TELECINE:
                yield from self._film(run)
            elif self.method == MATCH:
                yield from filtered(matched(run, self.order), self._bwdif("interlaced"))
            else:
                yield from filtered(run, self._bwdif("all"))

    def _bwdif(self, which: str) -> str:
        mode = "send_field" if self.method == FIELDS else "send_frame"
        return f"bwdif=mode={mode}:parity={self.order}:deint={which}"

    def _runs(self, frames: Iterable[Any]) -> Iterator[Iterator[Any]]:
        """Splits the frames wherever one chain of filters cannot go on."""
        gaps = 0
        last = None

        def kind_of(frame: Any) -> object:
            nonlocal gaps, last
            if self.method == TELECINE and last is not None:
                gaps += frame.time - last > _LONGEST_FILLED_SECONDS
            last = frame.time
            return gaps, format_of(frame)

        return (run for _, run in groupby(frames, kind_of))

    def _film(self, run: Iterator[Any]) -> Iterator[Any]:
        first = next(run)
        cycle_seconds = CYCLE / self.source_rate
        cycles = (first.pts * first.time_base - self.first_frame_time) // cycle_seconds
        start = self.first_frame_time + cycles * cycle_seconds
        progressive = self._matched_unless_soft(self._evenly(chain([first], run), start))
        film = filtered(progressive, self._bwdif("interlaced"), f"decimate=cycle={CYCLE}")
        for index, frame in enumerate(film):
            frame.time_base = self.tick
            frame.pts = round((start + index / self.rate) / self.tick)
            frame.duration = round(1 / (self.rate * self.tick))
            yield frame

    def _evenly(self, frames: Iterator[Any], start: Fraction) -> Iterator[tuple[Any, bool]]:
        """Yields a frame for each step of the video's rate, and whether it is soft telecine.

        `decimate` only counts frames, so without this the sound would drift wherever one is lost,
        and wherever a disc stores the film's whole frames with flags that repeat their fields.
        """
        steps = 0
        follows_three_fields = False

        def place_of(frame: Any) -> Fraction:
            return (frame.pts * frame.time_base - start) * self.source_rate

        for frame, following in pairwise(chain(frames, [_END])):
            place = place_of(frame)
            end = place + 1 if following is _END else place_of(following)
            has_three_fields = round(2 * (end - place)) == 3
            is_soft = (has_three_fields or follows_three_fields) and not frame.interlaced_frame
            follows_three_fields = has_three_fields
            # A frame may start at any field, so the limit lies between two, where none does.
            while steps < end - 1 / 4:
                frame.time_base = 1 / self.source_rate
                frame.pts = steps
                steps += 1
                yield frame, is_soft

    def _matched_unless_soft(self, frames: Iterator[tuple[Any, bool]]) -> Iterator[Any]:
        """Soft telecine is whole already, and `fieldmatch` errs where little moves."""
        waiting: deque[Any] = deque()

        def noted() -> Iterator[Any]:
            for frame, is_soft in frames:
                waiting.append(frame if is_soft else None)
                yield frame

        for step, guess in enumerate(matched(noted(), self.order)):
            frame = waiting.popleft() or guess
            frame.pts = step
            yield frame


def matched(frames: Iterable[Any], order: str) -> Iterator[Any]:
    """Pairs each field with the neighbour that fits. A frame that is still combed gets its flag."""
    return filtered(frames, f"fieldmatch=order={order}:combmatch=full")


def format_of(frame: Any) -> tuple[object, ...]:
    return frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range


def in_planar_yuv(frame: Any, deep: bool = False) -> Any:
    """Returns the frame in a format that the filters take. Their own conversion would be coarse."""
    matrix, range_ = coding_of(frame)
    frame.colorspace = BT709 if matrix == RGB else matrix
    frame.color_range = range_
    # Rows of chroma must not be resampled, since they belong to different fields.
    if frame.format.chroma_height(2) == 1:
        sampling = 420
    else:
        sampling = 422 if frame.format.chroma_width(2) == 1 else 444
    name = f"yuv{sampling}p16le" if deep else f"yuv{sampling}p"
    if frame.format.name == name:
        return frame
    if matrix == RGB:
        range_ = LIMITED  # in the full range, FFmpeg's chroma is half a level too low
    return frame.reformat(format=name, dst_color_range=range_, interpolation=EXACT, threads=1)
