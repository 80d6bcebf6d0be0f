"""Reads all the packets of a video before the work, to learn what its header does not tell."""

import hashlib
import math
from dataclasses import dataclass
from fractions import Fraction

from lmlt_arch.common.errors import UserError
from lmlt_arch.videos.reading import Video
from lmlt_arch.videos.times import WHOLE, Span, time_of
from lmlt_arch.videos.track_trials import Sample

_SLACK_SECONDS = 1  # by which an intact file's times may disagree


@dataclass(frozen=True)
class Survey:
    digest: str  # of the coded frames and their times
    samples: dict[int, Sample]  # of each track of sound or subtitles, by its index
    faults: list[str]


def survey(video: Video, span: Span) -> Survey:
    digest = hashlib.sha256()
    samples = {stream.index: Sample() for stream in video.copied}
    end = Fraction(0)
    pause = Fraction(0)  # a last frame may stand as long as any before it
    clock = -math.inf
    for packet in video.packets(span):
        start = time_of(packet)
        if start is not None:
            pause = max(pause, start - end)
            end = max(end, start + (packet.duration or 0) * packet.time_base)
        if packet.stream.index in samples:
            samples[packet.stream.index].add(packet)
        elif packet.stream.index == video.stream.index:
            digest.update(packet)
            digest.update(str(packet.pts).encode())
            if packet.dts is not None:
                _check_clock(video, clock, packet.dts * video.tick)
                clock = max(clock, packet.dts * video.tick)
    faults = []
    if span == WHOLE and end + pause < video.seconds - _SLACK_SECONDS:
        faults.append(f"it ends at {float(end):.1f} s of {video.seconds:.1f}")
    return Survey(digest.hexdigest(), samples, faults)


def _check_clock(video: Video, reached: float, now: float) -> None:
    if now < reached - _SLACK_SECONDS:
        raise UserError(
            f"Cannot read {video.path}: its clock starts again after {float(reached):.1f} s, as "
            "in files that were joined. `ffmpeg -i IN -map 0 -dn -c copy OUT.mkv` mends that."
        )
