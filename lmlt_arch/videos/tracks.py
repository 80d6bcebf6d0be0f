"""Copies sound and subtitles into the output, or converts those that it cannot hold."""

import io
from contextlib import suppress
from fractions import Fraction
from typing import Any

from lmlt_arch.videos.pyav import av

# What each muxer gets in place of a track that it cannot hold.
_AUDIO = {"mp4": "aac", "mov": "aac", "matroska": "flac", "webm": "libopus"}
_SUBTITLES = {"mp4": "mov_text", "mov": "mov_text", "matroska": "ass", "webm": "webvtt"}
_BITS_PER_CHANNEL = 96_000  # a second
_JITTER_SECONDS = 0.05  # by which a container's coarse times may miss the count of samples


class Track:
    """A track whose packets are copied unchanged."""

    def __init__(self, container: Any, original: Any) -> None:
        self.stream = container.add_stream_from_template(original)
        self.hides_samples = container.format.name in ("mp4", "mov")  # by an edit list
        self.trimmed: list[Any] = []

    def packets_for(self, packet: Any) -> list[Any]:
        packet.stream = self.stream
        if packet.is_discard:  # cut away. A decoder needs only the last such packet, to start up
            self.trimmed = [packet] if self.hides_samples else []
            return []
        before, self.trimmed = self.trimmed, []
        return [each for each in before if each.pts < 0] + [packet]

    def flush(self) -> list[Any]:
        return []


class ConvertedAudio(Track):
    def __init__(self, container: Any, original: Any) -> None:
        encoder, self.decoder = _AUDIO[container.format.name], original.codec_context
        rate, channels = self.decoder.sample_rate, self.decoder.layout.nb_channels
        rate = rate if rate in (av.Codec(encoder, "w").audio_rates or [rate]) else 48_000
        self.stream = container.add_stream(encoder, rate, layout=f"{channels}c")
        if encoder != "flac":
            self.stream.bit_rate = _BITS_PER_CHANNEL * channels
        elif self.decoder.format.bits > 16:
            self.stream.format = "s32"
        self.tick = original.time_base
        self.end: int | None = None  # of the last frame, in samples

    def packets_for(self, packet: Any) -> list[Any]:
        packets = []
        for frame in self.decoder.decode(packet):
            rate, start = frame.sample_rate, self.end or 0
            if frame.pts is not None:
                stated = round(frame.pts * self.tick * rate)
                if self.end is None or stated - start > _JITTER_SECONDS * rate:
                    start = stated
            frame.pts, frame.time_base, self.end = start, Fraction(1, rate), start + frame.samples
            packets += self.stream.encode(frame)
        return packets

    def flush(self) -> list[Any]:
        return self.packets_for(None) + self.stream.encode(None)


class ConvertedSubtitles(Track):
    def __init__(self, container: Any, original: Any) -> None:
        self.decoder = original.codec_context
        self.decoder.open(strict=False)
        encoder = _SUBTITLES[container.format.name]
        self.stream = container.add_stream(encoder, time_base=Fraction(1, 1000))
        self.stream.codec_context.subtitle_header = self.decoder.subtitle_header

    def packets_for(self, packet: Any) -> list[Any]:
        subtitles = self.decoder.decode2(packet)
        if not (subtitles and any(each.dialogue for each in subtitles)):  # MP4 fills its pauses
            return []
        converted = self.stream.codec_context.encode_subtitle(subtitles)
        converted.stream, converted.time_base = self.stream, packet.time_base
        converted.pts = converted.dts = packet.pts
        converted.duration = packet.duration
        return [converted]


def add_track(container: Any, original: Any) -> Track | None:
    """Adds the track. It returns None for image subtitles that the container cannot hold."""
    if original.type == "attachment" or _can_hold(container.format.name, original):
        return Track(container, original)
    if original.type == "audio":
        return ConvertedAudio(container, original)
    is_text = original.codec_context.codec.text_sub
    return ConvertedSubtitles(container, original) if is_text else None


def _can_hold(muxer: str, original: Any) -> bool:
    """Tries to write a header, since some muxers refuse a codec only then."""
    with suppress(ValueError, av.FFmpegError), av.open(io.BytesIO(), "w", muxer) as container:
        container.add_stream_from_template(original)
        container.start_encoding()
        return True
    return False
