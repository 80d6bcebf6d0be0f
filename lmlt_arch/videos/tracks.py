"""Copies sound and subtitles into the output, or converts those that it cannot hold."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from lmlt_arch.videos.pyav import av

# What each muxer gets in place of a track that it cannot hold.
_AUDIO = {"mp4": "aac", "mov": "aac", "matroska": "flac", "webm": "libopus"}
_SUBTITLES = {"mp4": "mov_text", "mov": "mov_text", "matroska": "ass", "webm": "webvtt"}
_BITS_PER_CHANNEL = 96_000  # a second
_JITTER_SECONDS = 0.05  # by which a container's coarse times may miss the count of samples
_ASS_FIELDS = 8  # that stand before the text of a cue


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
        before = self.trimmed
        self.trimmed = []
        return [each for each in before if each.pts < 0] + [packet]

    def flush(self) -> list[Any]:
        return []


class DvdSubtitles(Track):
    """A copied track that states its canvas. A player would otherwise take the upscaled video's."""

    def __init__(self, container: Any, original: Any, canvas: tuple[int, int]) -> None:
        super().__init__(container, original)
        context = self.stream.codec_context
        header = context.extradata or b""
        if b"size:" not in header:
            context.extradata = b"size: %dx%d\n" % canvas + header
        context.open()  # which reads that size, for the muxers that store it themselves


def sound_format(frame: Any) -> tuple[str, int, str]:
    return frame.layout.name, frame.sample_rate, frame.format.name


class ConvertedAudio(Track):
    def __init__(self, container: Any, original: Any, layout: str) -> None:
        encoder = _AUDIO[container.format.name]
        self.decoder = original.codec_context
        rate = self.decoder.sample_rate
        rate = rate if rate in (av.Codec(encoder, "w").audio_rates or [rate]) else 48_000
        self.stream = container.add_stream(encoder, rate, layout=layout)
        if encoder != "flac":
            self.stream.bit_rate = _BITS_PER_CHANNEL * self.stream.layout.nb_channels
        elif self.decoder.format.bits > 16:
            self.stream.format = "s32"
        self.tick = original.time_base
        self.end: int | None = None  # of the last frame, in the output's samples
        self.resampler = av.AudioResampler()
        self.resampled_format: tuple[str, int, str] | None = None

    def packets_for(self, packet: Any) -> list[Any]:
        stream = self.stream
        packets = []
        for frame in self.decoder.decode(packet):
            if sound_format(frame) != self.resampled_format:  # a resampler takes only one
                packets += self._encoded(None)
                self.resampler = av.AudioResampler(stream.format, stream.layout, stream.rate)
                self.resampled_format = sound_format(frame)
            if frame.pts is not None:
                stated = round(frame.pts * self.tick * stream.rate)
                if self.end is None or stated - self.end > _JITTER_SECONDS * stream.rate:
                    self.end = stated
            packets += self._encoded(frame)
        return packets

    def _encoded(self, frame: Any) -> list[Any]:
        packets = []
        for resampled in self.resampler.resample(frame):
            if resampled is not None:
                resampled.pts = self.end or 0
                resampled.time_base = Fraction(1, self.stream.rate)
                self.end = resampled.pts + resampled.samples
                packets += self.stream.encode(resampled)
        return packets

    def flush(self) -> list[Any]:
        return self.packets_for(None) + self._encoded(None) + self.stream.encode(None)


@dataclass(frozen=True)
class _Cue:
    end: int
    line: bytes  # in the syntax of ASS


class ConvertedSubtitles(Track):
    def __init__(self, container: Any, original: Any) -> None:
        self.decoder = original.codec_context
        self.decoder.open(strict=False)
        encoder = _SUBTITLES[container.format.name]
        self.stream = container.add_stream(encoder, time_base=Fraction(1, 1000))
        self.stream.codec_context.subtitle_header = self.decoder.subtitle_header
        self.tick = original.time_base
        self.one_at_a_time = encoder == "mov_text"
        self.showing: list[_Cue] = []
        self.written_until = 0

    def packets_for(self, packet: Any) -> list[Any]:
        subtitles = self.decoder.decode2(packet)
        if not (subtitles and any(each.dialogue for each in subtitles)):  # MP4 fills its pauses
            return []
        end = packet.pts + (packet.duration or 0)
        if not self.one_at_a_time:
            return [self._encoded(subtitles, packet.pts, end)]
        packets = self._joined_until(packet.pts)
        self.showing += [_Cue(end, each.ass) for each in subtitles]
        return packets

    def flush(self) -> list[Any]:
        return self._joined_until(max((cue.end for cue in self.showing), default=0))

    def _joined_until(self, time: int) -> list[Any]:
        """Cuts the cues wherever one starts or ends, and joins those that show together."""
        packets = []
        while self.written_until < time:
            self.showing = [cue for cue in self.showing if cue.end > self.written_until]
            end = min([time, *(cue.end for cue in self.showing)])
            if self.showing:
                first, *others = (cue.line for cue in self.showing)
                texts = [line.split(b",", _ASS_FIELDS)[-1] for line in others]
                line = rb"{\r}\N".join([first, *texts])  # \r ends the style of the line above
                joined = av.subtitles.subtitle.SubtitleSet.create(line, 0, 0)
                packets.append(self._encoded(joined, self.written_until, end))
            self.written_until = end
        return packets

    def _encoded(self, subtitles: Any, start: int, end: int) -> Any:
        packet = self.stream.codec_context.encode_subtitle(subtitles)
        packet.stream = self.stream
        packet.time_base = self.tick
        packet.pts = packet.dts = start
        packet.duration = end - start
        return packet
