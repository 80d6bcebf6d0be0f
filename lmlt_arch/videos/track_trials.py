"""Chooses how each track is written, by trying it with real packets before any frame is upscaled.

A muxer may accept a track's header and fail at the end of the file, or store what cannot be played.
"""

import io
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lmlt_arch.videos.pyav import av
from lmlt_arch.videos.reading import Video
from lmlt_arch.videos.tracks import (
    ConvertedAudio,
    ConvertedSubtitles,
    DvdSubtitles,
    Track,
    sound_format,
)

AddTrack = Callable[[Any, Any], Track]  # it takes the output's container and the source's stream

_PACKETS_TRIED = 8  # of each format that a track has
# For 1 to 8 channels. They are the layouts that Opus takes, and the other encoders too.
_LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")


@dataclass
class Sample:
    """Packets of one track. It must see them all, since the format of sound may change anywhere."""

    packets: list[Any] = field(default_factory=list)
    counts: Counter[Any] = field(default_factory=Counter)  # by sound format

    def add(self, packet: Any) -> None:
        if packet.is_discard:
            return
        format_ = None
        if packet.stream.type == "audio":
            try:
                format_ = sound_format(packet.decode()[0])
            except (av.FFmpegError, IndexError):  # the run itself reports what is corrupt
                return
        self.counts[format_] += 1
        if self.counts[format_] <= _PACKETS_TRIED:
            self.packets.append(packet)


def choose_tracks(
    video: Video, samples: dict[int, Sample], muxer: str, strip: bool
) -> dict[int, AddTrack]:
    """Returns the tracks to write, by their index. Subtitles that cannot be held are left out."""
    chosen = {}
    # Drones and dashboard cameras keep their route in a subtitle track.
    wanted = [stream for stream in video.copied if stream.type == "audio" or not strip]
    for stream in wanted:
        sample = samples[stream.index]
        for add_track in _candidates(video, stream, sample):
            if _works(add_track, muxer, stream, sample):
                chosen[stream.index] = add_track
                break
        if stream.type == "audio" and stream.index not in chosen:
            sound = f"{stream.codec_context.name}, {stream.codec_context.layout.name}"
            raise ValueError(f"its sound ({sound}) can be neither copied nor converted")
    return chosen


def _candidates(video: Video, stream: Any, sample: Sample) -> list[AddTrack]:
    context = stream.codec_context
    if stream.type == "audio":
        layouts = [name for name, _, _ in sample.counts] or [context.layout.name]
        return [Track, partial(ConvertedAudio, layout=_layout_holding(layouts))]
    if context.codec.canonical_name == "dvd_subtitle":
        return [partial(DvdSubtitles, canvas=video.properties.stored_size)]
    return [Track, ConvertedSubtitles] if context.codec.text_sub else [Track]


def _layout_holding(names: list[str]) -> str:
    """Returns the smallest common layout that has a speaker for each channel of these."""
    layouts = [av.AudioLayout(name) for name in names]
    count = max(layout.nb_channels for layout in layouts)
    needed = set().union(*map(_speakers, layouts))
    for name in _LAYOUTS[count - 1 :]:
        if needed <= _speakers(av.AudioLayout(name)):
            return name
    return _LAYOUTS[-1]


def _speakers(layout: Any) -> set[str]:
    if layout.name.endswith("channels") and layout.nb_channels <= len(_LAYOUTS):
        layout = av.AudioLayout(f"{layout.nb_channels}c")  # what FFmpeg assumes if none is named
    # Formats differ on whether a surround pair is at the sides or at the back.
    return {{"SL": "BL", "SR": "BR"}.get(each.name, each.name) for each in layout.channels}


def _works(add_track: AddTrack, muxer: str, stream: Any, sample: Sample) -> bool:
    """Whether the sample can be written to the end, and copied sound then plays as it did."""
    file = io.BytesIO()
    stream.codec_context.flush_buffers()
    try:
        with av.open(file, "w", muxer) as container:
            track = add_track(container, stream)
            container.start_encoding()
            for packet in sample.packets:
                container.mux(track.packets_for(_copy_of(packet)))
            container.mux(track.flush())
        if add_track is not Track or stream.type != "audio" or len(sample.counts) < 2:
            return True
        # A container may state the format once for the whole track, as it does for AAC.
        with av.open(io.BytesIO(file.getvalue()), "r") as written:
            return set(map(sound_format, written.decode(audio=0))) == sample.counts.keys()
    except (ValueError, av.FFmpegError):
        return False


def _copy_of(packet: Any) -> Any:
    """Returns a copy, since a muxer changes the times of the packets that it is given."""
    copy = av.Packet(packet.size)
    copy.update(packet)
    for name in ("time_base", "pts", "dts", "is_keyframe"):
        setattr(copy, name, getattr(packet, name))
    copy.duration = packet.duration or 0
    return copy
