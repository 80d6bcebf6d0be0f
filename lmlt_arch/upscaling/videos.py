"""Upscales one video, a few frames at a time."""

import io
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import atomic
from lmlt_arch.common.threads import ahead
from lmlt_arch.engine.canvas import Progress
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.images.measured import is_measured
from lmlt_arch.images.raster import Pixels
from lmlt_arch.images.reading import check_size
from lmlt_arch.upscaling.images import upscale_image, white_level_of
from lmlt_arch.upscaling.options import UpscaleOptions
from lmlt_arch.upscaling.photos import DIM_NOTE, ModelFor
from lmlt_arch.videos.formats import CODECS, CONTAINERS, LOSSLESS, VIDEO_QUALITY
from lmlt_arch.videos.pyav import failing_as
from lmlt_arch.videos.reading import Frame, Video
from lmlt_arch.videos.track_trials import choose_tracks
from lmlt_arch.videos.tracks import ConvertedAudio, ConvertedSubtitles
from lmlt_arch.videos.writing import Encoding, VideoWriter
from lmlt_arch.weights.names import MEASURED_DETAIL, MOVING_DETAIL

_WAITING_FRAMES = 2  # on each side of the network
_BATCH = 100  # packets, where the sound goes on without frames


@dataclass(frozen=True)
class VideoJob:
    source: Path
    target: Path
    model: nn.Module
    options: UpscaleOptions
    encoding: Encoding
    measured: bool
    work: float
    notes: list[str]

    def run(self, progress: Progress) -> str | None:
        """Writes all that can be read of the source, and returns what was corrupt in it."""
        with (
            closing(Video(self.source)) as video,
            atomic(self.target, self.options.force) as draft,
            failing_as(f"Cannot write {self.target}"),
            closing(VideoWriter(draft, video, self.encoding)) as writer,
        ):
            self._stream(video, writer, progress)
            writer.finish()
        progress(1)
        if writer.refused:
            lost = f"{writer.refused:,} pieces of its sound or subtitles"
            video.faults.append(f"{lost} were corrupt or out of order")
        return " and ".join(video.faults) or None

    def _stream(self, video: Video, writer: VideoWriter, progress: Progress) -> None:
        """Decoding and encoding have a thread each, so that the network waits for neither."""
        waiting: deque[Future[None]] = deque()
        batches = _batches(video)
        # The pools are left only once nothing uses `video` or `writer`.
        with ThreadPoolExecutor(1) as decoder, ThreadPoolExecutor(1) as encoder:
            for decoded in ahead(decoder, lambda _: next(batches, []), count(), _WAITING_FRAMES):
                batch = decoded.result()
                if not batch:
                    break
                frame = batch[-1]
                if isinstance(frame, Frame):
                    progress(video.share_before(frame))
                    batch[-1] = replace(frame, pixels=self._upscaled(frame.pixels))
                waiting.append(encoder.submit(writer.add, batch))
                if len(waiting) > _WAITING_FRAMES:
                    waiting.popleft().result()
            for each in waiting:
                each.result()

    def _upscaled(self, pixels: Pixels) -> Pixels:
        options = self.options
        return upscale_image(
            self.model,
            pixels,
            ensemble=options.ensemble,
            progress=None,
            measured=self.measured,
            white_level=options.white_level,
        )


def _batches(video: Video) -> Iterator[list[Any]]:
    """Yields each frame together with the packets of sound and subtitles that came before it."""
    batch = []
    for item in video:
        batch.append(item)
        if isinstance(item, Frame) or len(batch) == _BATCH:
            yield batch
            batch = []
    if batch:
        yield batch


def video_job(source: Path, target: Path, options: UpscaleOptions, model_for: ModelFor) -> VideoJob:
    """Plans one video from its header, and refuses what can be known before the network runs."""
    suffix = target.suffix.lower()
    muxer, codecs = CONTAINERS[suffix]
    if options.codec not in (None, *codecs):
        raise UserError(
            f"Cannot write {target}: {suffix} takes {', '.join(codecs)}, not {options.codec}."
        )
    with closing(Video(source)) as video:
        properties = video.properties
        check_size(properties.width, properties.height, options.max_pixels, source)
        measured = _is_measured(source)
        # A dark film in YUV was lossy already, and would fill a disk as RGB.
        is_exact = properties.grey or video.stream.format.is_rgb
        is_lossless = measured and is_exact and LOSSLESS in codecs
        codec = options.codec or (LOSSLESS if is_lossless else codecs[0])
        # Pixels are made square where their shape cannot be stored, or a size is asked for.
        keeps_aspect = muxer in ("mp4", "mov") or CODECS[codec].holds_aspect
        aspect = (
            properties.pixel_aspect if keeps_aspect and not (options.width or options.height) else 1
        )
        sides = (properties.height, float(properties.width * properties.pixel_aspect / aspect))
        model = model_for(options.factor(*sides), MEASURED_DETAIL if measured else MOVING_DETAIL)
        scale = geometry_of(model).scale
        wanted = options.size(*sides, scale, source)
        height, width = wanted
        if CODECS[codec].rate_factors:  # colour is stored for pairs of rows and columns
            height = height + height % 2
            width = width + width % 2
        if max(height, width) > CODECS[codec].max_side:
            raise UserError(f"Cannot write {target}: {width}x{height} is too large for {codec}.")
        quality = options.quality or VIDEO_QUALITY
        with failing_as(f"Cannot write {target}"):
            encoding = Encoding(
                suffix=suffix,
                codec=codec,
                quality=quality,
                size=(height, width),
                pixel_aspect=Fraction(aspect),
                strip=options.strip,
                tracks=choose_tracks(source, muxer, options.strip),
            )
            with closing(VideoWriter(io.BytesIO(), video, encoding)) as writer:
                notes = _losses(video, writer) + options.stretch_note(*sides, scale)
        if (height, width) != wanted:
            notes.append(f"the result is {width}x{height}, as {codec} needs even sides")
        is_corrected = measured and not white_level_of(model, options.white_level)
        if is_corrected and not properties.deep_grey:
            notes.append(DIM_NOTE)
        if is_corrected and codec != LOSSLESS:
            notes.append(f"{codec} is lossy. To keep its values, write .mkv with --codec ffv1")
        work = properties.height * properties.width * max(video.seconds * video.rate, 1)
    return VideoJob(
        source=source,
        target=target,
        model=model,
        options=options,
        encoding=encoding,
        measured=measured,
        work=work,
        notes=notes,
    )


def _is_measured(source: Path) -> bool:
    with closing(Video(source)) as video:
        frames = (item.pixels for item in video if isinstance(item, Frame))
        return is_measured(frames, video.properties.deep_grey)


def _losses(video: Video, writer: VideoWriter) -> list[str]:
    streams = video.container.streams
    kept = {video.stream.index, *writer.tracks}
    kinds = Counter(stream.type for stream in streams if stream.index not in kept)
    if video.container.chapters():  # MP4 keeps them in a track, and they are copied
        kinds -= Counter(["data"])
    dropped = [f"{n} {kind} track{'s' if n > 1 else ''}" for kind, n in kinds.items()]
    dropped += video.properties.dropped
    if video.alpha:
        dropped.append("its transparency, if it had any")
    notes = [f"dropped {part}" for part in dropped]
    for index, track in writer.tracks.items():
        if isinstance(track, ConvertedAudio | ConvertedSubtitles):
            old, new = (
                s.codec_context.codec.canonical_name for s in (streams[index], track.stream)
            )
            notes.append(
                f"converted its {streams[index].type} from {old}, "
                f"which {writer.encoding.suffix} cannot hold, to {new}"
            )
    return notes
