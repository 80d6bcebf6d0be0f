"""Reads a video as upright RGB frames, with the packets of its sound and subtitles."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.images.raster import Pixels, upright
from lmlt_arch.videos.properties import (
    StreamProperties,
    coding_of,
    is_marked_interlaced,
    unsupported_reason,
)
from lmlt_arch.videos.pyav import EXACT, av, failing_as

_COPIED = ("audio", "subtitle")
_SLACK_SECONDS = 1  # by which an intact file's times may disagree


@dataclass(frozen=True)
class Frame:
    pixels: Pixels
    start: int  # in the video stream's time base
    duration: int


def _open(path: Path) -> Any:
    """Opens the absolute path, since FFmpeg would take a name with a colon for a protocol."""
    return av.open(str(path.absolute()), metadata_errors="replace")


def _is_video_stream(stream: Any) -> bool:
    return stream.type == "video" and not stream.disposition & av.stream.Disposition.attached_pic


class Video:
    """An open video. Iterating over it, once, gives frames and packets in the file's order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.faults: list[str] = []
        with failing_as(f"Cannot read {path}"), ExitStack() as stack:
            self.container = stack.enter_context(_open(path))
            self.stream: Any = next(filter(_is_video_stream, self.container.streams), None)
            if self.stream is None or self.stream.codec_context is None:
                raise ValueError("it holds no video that FFmpeg can decode")
            self.marked_interlaced = is_marked_interlaced(self.stream)
            with closing(_open(path)) as again:
                first = next(self._decoded(again.demux(again.streams[self.stream.index])), None)
            if first is None:
                raise ValueError("it holds no whole frame")
            self.properties = StreamProperties.of(first, self.stream)
            self.alpha = _has_alpha(first, self.stream)
            stack.pop_all()
        self.rate: Fraction = self.stream.average_rate or self.stream.guessed_rate or Fraction(25)
        self.copied = [s for s in self.container.streams if s.type in _COPIED and s.codec_context]
        # A broadcast's clock starts anywhere. Other files keep their times to the tick.
        restarts = self.container.format.flags & av.format.Flags.ts_discont.value
        self.start = Fraction(self.container.start_time or 0, av.time_base)
        self.origin = self.start if restarts else Fraction(0)
        self.seconds = (self.container.duration or 0) / av.time_base

    def close(self) -> None:
        self.container.close()

    def share_before(self, frame: Frame) -> float:
        elapsed = frame.start * self.stream.time_base + self.origin - self.start
        return float(elapsed) / self.seconds if self.seconds else 0

    def __iter__(self) -> Iterator[Any]:
        self.faults.clear()
        converter = av.video.reformatter.VideoReformatter()
        tick = self.stream.time_base
        expected = 0
        last = -sys.maxsize
        moved = 0
        step = max(round(1 / (self.rate * tick)), 1)
        # AVI has only the times of decoding, and FFmpeg's guesses come out of order.
        stamp = "dts" if self.container.format.name == "avi" else "pts"
        with failing_as(f"Cannot read {self.path}"):
            for item in self._decoded(self._packets()):
                if isinstance(item, av.Packet):
                    yield item
                    continue
                start = expected if getattr(item, stamp) is None else getattr(item, stamp)
                if (last - start) * tick > _SLACK_SECONDS:
                    raise ValueError(
                        f"its clock starts again after {float(last * tick):.1f} s, as in files "
                        "that were joined. `ffmpeg -i IN -c copy OUT.mkv` mends that"
                    )
                moved += start <= last
                last = max(start, last + 1)  # encoders insist on rising times
                duration = item.duration or step
                expected = last + duration
                yield Frame(self._pixels(item, converter), last, duration)
        if moved:
            self.faults.append(f"{moved:,} of its frames were out of order, and were put later")

    def _packets(self) -> Iterator[Any]:
        wanted = {stream.index for stream in (self.stream, *self.copied)}
        end = pause = 0  # a last frame may stand as long as any before it
        for packet in self.container.demux():
            start = packet.dts if packet.pts is None else packet.pts
            if start is not None:
                reached = (start + (packet.duration or 0)) * packet.time_base
                pause = max(pause, start * packet.time_base - end)
                end = max(end, reached)
            if packet.stream.index in wanted:
                shift = round(self.origin / packet.time_base)
                packet.pts, packet.dts = (
                    t if t is None else t - shift for t in (packet.pts, packet.dts)
                )
                yield packet
        if end + pause < self.seconds - _SLACK_SECONDS:
            self.faults.append(f"it ends at {float(end):.1f} s of {self.seconds:.1f}")

    def _decoded(self, packets: Iterator[Any]) -> Iterator[Any]:
        corrupt = 0
        for packet in packets:
            if packet.stream.type != "video":
                if packet.size:
                    yield packet
                continue
            if not packet.size and packet.pts is not None:
                continue  # a repeat, which would flush the decoder
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                frames = []
                corrupt = corrupt + 1
            for frame in frames:
                reason = unsupported_reason(frame, self.marked_interlaced)
                if reason:
                    raise UserError(f"Cannot upscale {self.path}: {reason}.")
                corrupt += frame.is_corrupt
                yield frame
        if corrupt:
            self.faults.append(f"{corrupt:,} of its frames could not be decoded whole")

    def _pixels(self, frame: Any, converter: Any) -> Pixels:
        """Converts a frame to upright RGB at the size of the first, as a player would show it."""
        properties = self.properties
        frame.colorspace, range_ = coding_of(frame)
        rgb = converter.reformat(
            frame,
            *properties.stored_size,
            "rgb48le" if properties.deep else "rgb24",
            src_color_range=range_,
            interpolation=EXACT,
            threads=1,
        )
        return upright(rgb.to_ndarray()[properties.crop], properties.orientation)


def _has_alpha(frame: Any, stream: Any) -> bool:
    declared = "alpha_mode" in map(str.lower, stream.metadata)  # WebM keeps it beside the frames
    return declared or any(component.is_alpha for component in frame.format.components)
