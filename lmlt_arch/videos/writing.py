"""Puts encoded frames into a container, beside the sound and subtitles of their source."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from lmlt_arch.videos.encoding import CodedFrame, Encoding
from lmlt_arch.videos.pyav import av
from lmlt_arch.videos.reading import Video
from lmlt_arch.videos.times import WHOLE, Span, move, time_of
from lmlt_arch.videos.track_trials import AddTrack
from lmlt_arch.videos.tracks import Track

_ABOUT_A_TRACK = ("language", "title", "filename", "mimetype")
_ABOUT_THE_OLD_FILE = ("major_brand", "minor_version", "compatible_brands", "encoder")


@dataclass(frozen=True)
class Output:
    muxer: str
    encoding: Encoding
    strip: bool
    tracks: dict[int, AddTrack]  # by their index in the source


class VideoWriter:
    """Writes a video. It writes the header at once, so an unsuitable container fails early.

    A span other than the whole video is moved to start at zero.
    """

    def __init__(
        self, file: Path | IO[bytes], source: Video, output: Output, span: Span = WHOLE
    ) -> None:
        self.source = source
        self.output = output
        self.span = span
        self.refused = 0  # of the copied packets
        tags = {} if output.strip else source.container.metadata
        tags = {key: text for key, text in tags.items() if key.lower() not in _ABOUT_THE_OLD_FILE}
        self.container = av.open(
            str(file.absolute()) if isinstance(file, Path) else file,
            "w",
            output.muxer,
            container_options=self._muxer_options(tags, isinstance(file, Path)),
        )
        self.container.metadata.update(tags)
        self.container.set_chapters(self._chapters())
        self.stream = self._video_stream()
        wanted = dict(output.tracks)
        if output.muxer == "matroska" and not output.strip:
            wanted |= {font.index: Track for font in source.container.streams.attachments}
        self.tracks: dict[int, Track] = {}
        for index, add_track in wanted.items():
            original = source.container.streams[index]
            self.tracks[index] = add_track(self.container, original)
            self._describe(self.tracks[index].stream, original)
        self.container.start_encoding()

    def _muxer_options(self, tags: dict[str, str], on_disk: bool) -> dict[str, str]:
        if self.output.muxer not in ("mp4", "mov"):
            return {}
        phones = any(key.startswith("com.") for key in tags)  # their keys are otherwise dropped
        flags = ("+faststart" if on_disk else "") + ("+use_metadata_tags" if phones else "")
        # A late start is stored in this unit, which is otherwise a millisecond.
        return {"movie_timescale": "90000"} | ({"movflags": flags} if flags else {})

    def _chapters(self) -> list[dict[str, Any]]:
        chapters = []
        for chapter in self.source.container.chapters():
            if self.output.strip:
                chapter["metadata"] = {}
            if self.span != WHOLE:
                times = self._clipped(chapter["start"], chapter["end"], chapter["time_base"])
                if times is None:
                    continue
                chapter["start"], chapter["end"] = times
            chapters.append(chapter)
        return chapters

    def _clipped(self, start: int, end: int, tick: Fraction) -> tuple[int, int] | None:
        """Returns the part of an interval that lies in the span, on the output's clock."""
        zero = round(self.span.start / tick)
        start = max(start, zero)
        end = round(min(end, self.span.end / tick))
        return (start - zero, end - zero) if start < end else None

    def _video_stream(self) -> Any:
        encoding = self.output.encoding
        stream = self.container.add_stream(encoding.encoder, encoding.rate, time_base=encoding.tick)
        if encoding.codec == "hevc" and self.output.muxer != "matroska":
            stream.codec_context.codec_tag = "hvc1"  # Apple's players take no other
        encoding.open(stream.codec_context)  # it encodes nothing here, but makes the header
        self._describe(stream, self.source.stream)
        return stream

    def _describe(self, stream: Any, original: Any) -> None:
        stream.disposition = original.disposition.value
        kept = ("language",) if self.output.strip else _ABOUT_A_TRACK
        stream.metadata.update({k: v for k, v in original.metadata.items() if k.lower() in kept})

    def write(
        self,
        frames: Iterable[CodedFrame],
        starts: NDArray[np.int64],
        source_packets: Iterable[Any],
        progress: Callable[[float], None] | None = None,
    ) -> None:
        """Writes the whole file. `starts` has the times of the frames, in the same order."""
        video = self._video_packets(frames, starts, progress)
        copied: Iterable[Any] = (
            packet for packet in source_packets if packet.stream.index in self.tracks
        )
        if self.span != WHOLE:
            copied = self._in_the_span(copied)
        for packet in heapq.merge(video, copied, key=_decoding_time):
            if packet.stream is self.stream:
                self.container.mux(packet)
                continue
            try:
                for each in self.tracks[packet.stream.index].packets_for(packet):
                    self.container.mux(each)
            except (av.ArgumentError, av.InvalidDataError):  # out of order, or corrupt
                self.refused += 1
        for track in self.tracks.values():
            self.container.mux(track.flush())
        self.container.close()

    def _video_packets(
        self,
        frames: Iterable[CodedFrame],
        starts: NDArray[np.int64],
        progress: Callable[[float], None] | None,
    ) -> Iterator[Any]:
        tick = self.output.encoding.tick
        zero = 0 if self.span == WHOLE else round(self.span.start / tick)
        decoded_at = decoding_times(starts)
        for index, frame in enumerate(frames):
            packet = av.Packet(len(frame.data))
            packet.update(frame.data)
            packet.stream = self.stream
            packet.time_base = tick
            packet.pts = frame.start - zero
            packet.dts = int(decoded_at[index]) - zero
            packet.duration = frame.duration
            packet.is_keyframe = frame.is_keyframe
            if progress:
                progress(index / len(starts))
            yield packet

    def _in_the_span(self, packets: Iterable[Any]) -> Iterator[Any]:
        for packet in packets:
            start = time_of(packet)
            if packet.stream.type == "subtitle" and packet.duration and packet.pts is not None:
                times = self._clipped(packet.pts, packet.pts + packet.duration, packet.time_base)
                if times:
                    packet.pts = packet.dts = times[0]
                    packet.duration = times[1] - times[0]
                    yield packet
            elif start is not None and self.span.start <= start < self.span.end:
                move(packet, -round(self.span.start / packet.time_base))
                yield packet

    def close(self) -> None:
        with suppress(av.FFmpegError, OSError):  # the failure that led here says more
            self.container.close()


def decoding_times(starts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Takes when frames are shown, in the order of decoding, and returns when each is decoded.

    The encoder's own times would overlap at a joint. These rise, and none is later than its frame.
    """
    shown = np.sort(starts)
    delay = int((np.arange(len(starts)) - np.searchsorted(shown, starts)).max())
    before_the_first = shown[:delay] - (shown[delay] - shown[0])
    return np.concatenate([before_the_first, shown[: len(shown) - delay]])


def _decoding_time(packet: Any) -> float:
    return -math.inf if packet.dts is None else float(packet.dts * packet.time_base)
