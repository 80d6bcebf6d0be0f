"""Upscales one video. Decoding, both colour conversions and encoding run beside the network."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import atomic, check_space
from lmlt_arch.common.threads import ahead, prefetched, usable_cores
from lmlt_arch.engine.canvas import Progress
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.upscaling.in_flight import start_upscaling, when_due
from lmlt_arch.upscaling.options import UpscaleOptions
from lmlt_arch.videos.colours import FromRgb, ToRgb
from lmlt_arch.videos.deinterlacing import Deinterlacing
from lmlt_arch.videos.pyav import failing_as
from lmlt_arch.videos.reading import Video
from lmlt_arch.videos.timeline import Frame, Timeline
from lmlt_arch.videos.times import WHOLE, Span
from lmlt_arch.videos.unfinished import Fingerprint, Recorder, Unfinished, unfinished_work
from lmlt_arch.videos.writing import Output, VideoWriter

_WAITING_PIXELS = 150_000_000  # of the upscaled frames on their way to the encoder: 18 of 4K
_WRITING_SHARE = 0.01  # of the progress, for putting frames and sound together


@dataclass(frozen=True)
class VideoJob:
    source: Path
    target: Path
    model: nn.Module
    options: UpscaleOptions
    deinterlacing: Deinterlacing
    span: Span
    output: Output
    fingerprint: Fingerprint
    measured: bool
    work: float
    notes: list[str]
    faults: list[str]  # that are known beforehand

    def run(self, progress: Progress, note: Callable[[str], None]) -> str | None:
        """Writes all that can be read of the source, and returns what was corrupt in it."""
        with (
            failing_as(f"Cannot write {self.target}"),
            closing(Video(self.source)) as video,
            unfinished_work(self.target, self.fingerprint, note) as work,
        ):
            timeline = Timeline(video, self.deinterlacing, self.span)
            if work.bookmark:
                done = timedelta(seconds=round(timeline.seconds_before(work.bookmark.start)))
                note(f"{self.source}: going on after {done}, which {work.folder} holds.")
            self._upscale(timeline, work, lambda done: progress(done * (1 - _WRITING_SHARE)))
            refused = self._write(
                video, work, lambda done: progress(1 - (1 - done) * _WRITING_SHARE)
            )
        progress(1)
        faults = [f"{count:,} of its frames {fault}" for fault, count in (+video.faults).items()]
        if refused:
            faults.append(
                f"{refused:,} pieces of its sound or subtitles were corrupt or out of order"
            )
        return " and ".join(self.faults + faults) or None

    def _upscale(self, timeline: Timeline, work: Unfinished, progress: Progress) -> None:
        properties = timeline.video.properties
        upscaled_pixels = properties.height * properties.width * geometry_of(self.model).scale ** 2
        lead = max(min(usable_cores() + 2, _WAITING_PIXELS // upscaled_pixels), 2)
        to_rgb = ToRgb(properties)
        from_rgb = FromRgb(self.output.encoding)
        frames = timeline.frames_after(work.bookmark) if work.bookmark else timeline.frames()
        # The pools are left only once nothing uses the video or the recorder.
        with (
            closing(Recorder(work, self.output.encoding, timeline.bookmark)) as recorder,
            ThreadPoolExecutor(1) as decoder,
            ThreadPoolExecutor(min(usable_cores(), lead)) as converters,
            closing(_Encoding(recorder, lead)) as encoding,
        ):
            decoded = prefetched(decoder, frames, lead)
            in_rgb = ahead(converters, lambda frame: (frame, to_rgb(frame.image)), decoded, lead)
            started = (
                (frame, start_upscaling(self.model, pixels, self.options, self.measured))
                for frame, pixels in map(Future.result, in_rgb)
            )
            for frame, upscaling in when_due(started):
                encoding.add(frame, converters.submit(from_rgb, upscaling.result()))
                progress(timeline.share_before(frame))
            encoding.finish()

    def _write(self, video: Video, work: Unfinished, progress: Progress) -> int:
        """Writes the output, and returns how many packets of sound or subtitles it refused."""
        starts = np.fromiter(work.starts(), np.int64)
        if not len(starts):
            raise UserError(
                f"{self.source} has no frame in the part that --start and --duration name."
            )
        span = self.span
        if span != WHOLE:
            span = replace(span, start=int(starts.min()) * self.output.encoding.tick)
        check_space(work.folder, work.size, f"Joining the frames into {self.target}")
        with (
            atomic(self.target, self.options.force) as draft,
            closing(VideoWriter(draft, video, self.output, span)) as writer,
        ):
            packets = video.packets(self.span) if self.output.tracks else ()
            writer.write(work.frames(), starts, packets, progress)
        return writer.refused


class _Encoding:
    """Feeds the recorder on a thread of its own. Closing it saves the frames that it has got."""

    def __init__(self, recorder: Recorder, lead: int) -> None:
        self.recorder = recorder
        self.lead = lead
        self.thread = ThreadPoolExecutor(1)
        self.waiting: deque[Future[None]] = deque()
        self.has_failed = False

    def add(self, frame: Frame, image: Future[Any]) -> None:
        self._submit(lambda: self.recorder.add(frame, image.result()))
        while self.waiting and (len(self.waiting) > self.lead or self.waiting[0].done()):
            self.waiting.popleft().result()

    def finish(self) -> None:
        self._submit(self.recorder.save)
        for each in self.waiting:
            each.result()

    def close(self) -> None:
        self._submit(self.recorder.save)
        self.thread.shutdown()

    def _submit(self, step: Callable[[], None]) -> None:
        def unless_one_has_failed() -> None:  # or the saved frames would have a hole
            if not self.has_failed:
                self.has_failed = True
                step()
                self.has_failed = False

        self.waiting.append(self.thread.submit(unless_one_has_failed))
