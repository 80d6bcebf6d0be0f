"""Reads a video's header, its packets, and its decoded frames from any time on."""

import math
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from fractions import Fraction
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.videos.properties import StreamProperties, is_marked_interlaced, unsupported_reason
from lmlt_arch.videos.pyav import av, failing_as
from lmlt_arch.videos.times import WHOLE, Span, move, time_of, with_mended_frames, with_mended_sound

_COPIED = ("audio", "subtitle")
_SECONDS_BEFORE = 120  # a span, in which a subtitle may start that still shows in it
_SECONDS_AFTER = 10  # a span, by which a file may store its sound behind its frames
_HIGHEST_BELIEVED_RATE = 240  # a browser's recording states its clock's, which misleads encoders
# A DVD lists no tracks, and its subtitles start late. These are bytes and microseconds.
_LONG_PROBE = {"probesize": "100M", "analyzeduration": "120M"}
_CORRUPT = "could not be decoded whole"
_MOVED = "were out of order, and were put later"


def _open(path: Path, options: dict[str, str] | None = None) -> Any:
    """Opens the absolute path, since FFmpeg would take a name with a colon for a protocol."""
    return av.open(str(path.absolute()), container_options=options, metadata_errors="replace")


def _is_video_stream(stream: Any) -> bool:
    return stream.type == "video" and not stream.disposition & av.stream.Disposition.attached_pic


class Video:
    """An open video."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.faults: Counter[str] = Counter()  # how many of the decoded frames had each
        with failing_as(f"Cannot read {path}"), ExitStack() as stack:
            self.container = stack.enter_context(_open(path, _LONG_PROBE))
            self.stream: Any = next(filter(_is_video_stream, self.container.streams), None)
            if self.stream is None or self.stream.codec_context is None:
                raise ValueError("it holds no video that FFmpeg can decode")
            self.tick: Fraction = self.stream.time_base
            self.rate = Fraction(self.stream.average_rate or self.stream.guessed_rate or 25)
            # MPEG-4 has packets without a frame, which would pass for frames that the threads lost.
            self.decodes_in_threads = self.stream.codec_context.name != "mpeg4"
            self.is_program_stream = self.container.format.name == "mpeg"
            # A broadcast's clock starts anywhere. Other files keep their times to the tick.
            restarts = self.container.format.flags & av.format.Flags.ts_discont.value
            start = Fraction(self.container.start_time or 0, av.time_base)
            self.clock_offset = start if restarts else Fraction(0)
            self.start = start - self.clock_offset
            first = next(self.frames(), None)
            if first is None:
                raise ValueError("it holds no whole frame")
            if self.rate > _HIGHEST_BELIEVED_RATE:
                self.rate = self._measured_rate() or self.rate
            self.faults.clear()
            self.first_frame_time: Fraction = first.pts * self.tick
            self.properties = StreamProperties.of(first, self.stream)
            self.alpha = _has_alpha(first, self.stream)
            self.marked_interlaced = first.interlaced_frame or is_marked_interlaced(self.stream)
            stack.pop_all()
        self.copied = [s for s in self.container.streams if s.type in _COPIED and s.codec_context]
        self.seconds = (self.container.duration or 0) / av.time_base

    def _measured_rate(self) -> Fraction | None:
        starts = [frame.pts * self.tick for frame in islice(self.frames(), 30)]
        return (len(starts) - 1) / (starts[-1] - starts[0]) if len(starts) > 1 else None

    def close(self) -> None:
        self.container.close()

    def packets(self, span: Span = WHOLE) -> Iterator[Any]:
        """Yields the packets of all streams in and around the span. It can be called only once."""
        with failing_as(f"Cannot read {self.path}"):
            if span.start - _SECONDS_BEFORE > self.start:
                self._seek(self.container, span.start - _SECONDS_BEFORE)
            packets: Iterator[Any] = (p for p in self._on_our_clock(self.container) if p.size)
            if self.is_program_stream:
                packets = with_mended_sound(packets)
            for packet in packets:
                is_video = packet.stream.index == self.stream.index
                if is_video and (time_of(packet) or 0) > span.end + _SECONDS_AFTER:
                    break
                yield packet

    def frames(self, since: Fraction | float = -math.inf) -> Iterator[Any]:
        """Yields frames with rising times, from a keyframe at or before `since`."""
        margin = 0
        while since - margin > self.start:  # in an MPEG stream, a seek lands between keyframes
            frames = self.frames_near(since - margin)
            first = next(frames, None)
            if first is not None and first.pts * self.tick <= since:
                yield first
                yield from frames
                return
            margin = 4 * margin + 1
        yield from self.frames_near(None)

    def frames_near(self, time: Fraction | float | None) -> Iterator[Any]:
        """Yields frames from the keyframe that a seek finds, or without a time from the start."""
        with failing_as(f"Cannot read {self.path}"), closing(_open(self.path)) as container:
            stream = container.streams[self.stream.index]
            if self.decodes_in_threads:
                stream.thread_type = "AUTO"
            if time is not None:
                self._seek(container, time)
            frames = self._decoded(self._on_our_clock(container, stream))
            if time is not None:
                frames = dropwhile(lambda frame: not frame.key_frame, frames)
            frames = self._timed(frames, is_from_the_start=time is None)
            if self.is_program_stream:
                frames = with_mended_frames(frames)
            yield from self._with_rising_times(frames)

    def _seek(self, container: Any, time: Fraction | float) -> None:
        with suppress(av.FFmpegError):  # a file that cannot seek is read from its start
            ticks = int((time + self.clock_offset) / self.tick)
            container.seek(ticks, stream=container.streams[self.stream.index])

    def _on_our_clock(self, container: Any, *streams: Any) -> Iterator[Any]:
        # After its last packet, PyAV may trip over a stream that appeared since the opening.
        with suppress(IndexError):
            for packet in container.demux(*streams):
                move(packet, -round(self.clock_offset / packet.time_base))
                yield packet

    def _decoded(self, packets: Iterator[Any]) -> Iterator[Any]:
        latest_packet = -sys.maxsize
        latest_frames = [latest_packet, latest_packet]
        for packet in packets:
            if packet.pts is not None:
                if not packet.size:
                    continue  # a repeat, which would flush the decoder
                if not packet.is_discard:
                    latest_packet = max(latest_packet, packet.pts)
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                frames = []
                self.faults[_CORRUPT] += 1
            for frame in frames:
                reason = unsupported_reason(frame)
                if reason:
                    raise UserError(f"Cannot upscale {self.path}: {reason}.")
                self.faults[_CORRUPT] += frame.is_corrupt
                if frame.pts is not None:
                    latest_frames = sorted({*latest_frames, frame.pts})[-2:]
                yield frame
        # PyAV hides an error among the frames that the decoder's threads still hold at the end.
        before_last, last = latest_frames
        if self.decodes_in_threads and last > before_last:
            missing = int((latest_packet - last) / (last - before_last) + 0.25)
            self.faults[_CORRUPT] = max(self.faults[_CORRUPT], missing)

    def _timed(self, frames: Iterator[Any], is_from_the_start: bool) -> Iterator[Any]:
        """Gives each frame a start and a duration. One that states no start follows the last."""
        expected = 0 if is_from_the_start else None
        step = max(round(1 / (self.rate * self.tick)), 1)
        # AVI has only the times of decoding, and FFmpeg's guesses come out of order.
        stamp = "dts" if self.container.format.name == "avi" else "pts"
        for frame in frames:
            start = getattr(frame, stamp)
            frame.pts = expected if start is None else start
            if frame.pts is not None:
                frame.time_base = self.tick
                frame.duration = frame.duration or step
                expected = frame.pts + frame.duration
                yield frame

    def _with_rising_times(self, frames: Iterator[Any]) -> Iterator[Any]:
        last = -sys.maxsize
        for frame in frames:
            self.faults[_MOVED] += frame.pts <= last
            last = max(frame.pts, last + 1)
            frame.pts = last
            yield frame


def _has_alpha(frame: Any, stream: Any) -> bool:
    declared = "alpha_mode" in map(str.lower, stream.metadata)  # WebM keeps it beside the frames
    return declared or any(component.is_alpha for component in frame.format.components)
