"""Plans one video, and refuses what can be known before the network runs."""

import io
import math
from collections import Counter
from contextlib import closing
from dataclasses import asdict
from fractions import Fraction
from importlib import metadata
from pathlib import Path

import numpy as np
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.images.measured import is_measured
from lmlt_arch.images.reading import check_size
from lmlt_arch.upscaling.images import white_level_of
from lmlt_arch.upscaling.options import Size, UpscaleOptions
from lmlt_arch.upscaling.photos import DIM_NOTE, ModelFor
from lmlt_arch.upscaling.pixels import upscale_pixels
from lmlt_arch.upscaling.videos import VideoJob
from lmlt_arch.videos import encoding as encoders
from lmlt_arch.videos.colours import FromRgb, ToRgb
from lmlt_arch.videos.deinterlacing import Deinterlacing
from lmlt_arch.videos.encoding import Encoder, Encoding
from lmlt_arch.videos.formats import (
    CODECS,
    CONTAINERS,
    LOSSLESS,
    MAX_SIDE,
    RATE_CONTROLS,
    TUNINGS,
    VIDEO_QUALITY,
    Tuning,
)
from lmlt_arch.videos.interlacing import plan_deinterlacing
from lmlt_arch.videos.pyav import av, count_streams, failing_as, with_logged_cause
from lmlt_arch.videos.reading import Video
from lmlt_arch.videos.survey import survey
from lmlt_arch.videos.timeline import Timeline
from lmlt_arch.videos.times import WHOLE, Span
from lmlt_arch.videos.track_trials import choose_tracks
from lmlt_arch.videos.tracks import ConvertedAudio, ConvertedSubtitles
from lmlt_arch.videos.unfinished import Fingerprint
from lmlt_arch.videos.writing import Output, VideoWriter
from lmlt_arch.weights.checkpoints import tensors_digest
from lmlt_arch.weights.names import MEASURED_DETAIL, MOVING_DETAIL


def video_job(source: Path, target: Path, options: UpscaleOptions, model_for: ModelFor) -> VideoJob:
    suffix = target.suffix.lower()
    muxer = CONTAINERS[suffix][0]
    with closing(Video(source)) as video, failing_as(f"Cannot write {target}"):
        properties = video.properties
        check_size(properties.width, properties.height, options.max_pixels, source)
        span = _span(video, options)
        measured = is_measured(map(ToRgb(properties), video.frames()), properties.deep_grey)
        encoder = _encoder(video, suffix, options, measured)
        # Pixels are made square where their shape cannot be stored, or a size is asked for.
        keeps_aspect = muxer in ("mp4", "mov") or encoders.holds_pixel_aspect(encoder)
        is_sized = options.width or options.height
        aspect = properties.pixel_aspect if keeps_aspect and not is_sized else Fraction(1)
        sides = (properties.height, float(properties.width * properties.pixel_aspect / aspect))
        model = model_for(options.factor(*sides), MEASURED_DETAIL if measured else MOVING_DETAIL)
        scale = geometry_of(model).scale
        size = options.size(*sides, scale, source)
        deinterlacing, notes = plan_deinterlacing(video, options.deinterlace)
        encoding = _encoding(video, encoder, options, size, aspect, deinterlacing)
        header = encoding.open().extradata
        if options.encoder or options.encoder_option:
            _try_one_frame(video, Output(muxer, encoding, strip=True, tracks={}))
        found = survey(video, span)
        tracks = choose_tracks(video, found.samples, muxer, options.strip)
        output = Output(muxer, encoding, options.strip, tracks)
        # The end of the run opens it anew, and then lacks what the survey has learned of its sound.
        with (
            closing(Video(source)) as anew,
            closing(VideoWriter(io.BytesIO(), anew, output)) as writer,
        ):
            notes += _losses(video, writer, suffix)
        notes += options.stretch_note(*sides, scale) + _encoder_notes(encoding, size)
        if measured and not white_level_of(model, options.white_level):
            notes += _measured_notes(video, encoding)
        frames = max(Timeline(video, deinterlacing, span).seconds * deinterlacing.rate, 1)
    settings = {
        "input": (found.digest, properties),
        "--start or --duration": span,
        "weights": tensors_digest(model.state_dict()),
        "settings": (
            options.ensemble,
            white_level_of(model, options.white_level),
            options.precision,
        ),
        "deinterlacing": deinterlacing,
        "size or encoding": (asdict(encoding), header),
        "version": (metadata.version("lmlt-arch"), av.__version__),
    }
    return VideoJob(
        source=source,
        target=target,
        model=model,
        options=options,
        deinterlacing=deinterlacing,
        span=span,
        output=output,
        fingerprint=Fingerprint(
            {name: repr(value) for name, value in settings.items()}, _sample_of(model)
        ),
        measured=measured,
        work=properties.height * properties.width * frames,
        notes=notes,
        faults=found.faults,
    )


def _span(video: Video, options: UpscaleOptions) -> Span:
    if not (options.start or options.duration):
        return WHOLE
    if video.seconds and options.start >= video.seconds:
        raise UserError(
            f"--start is past the end of {video.path}, which lasts {video.seconds:g} s."
        )
    start = video.start + options.start
    return Span(start, start + (options.duration or math.inf))


def _encoder(video: Video, suffix: str, options: UpscaleOptions, measured: bool) -> str:
    codecs = CONTAINERS[suffix][1]
    if options.codec not in (None, *codecs):
        raise ValueError(f"{suffix} takes {', '.join(codecs)}, not {options.codec}")
    # A dark film in YUV was lossy already, and would fill a disk as RGB.
    is_exact = video.properties.grey or video.stream.format.is_rgb
    is_lossless = measured and is_exact and LOSSLESS in codecs
    encoder = options.encoder or CODECS[options.codec or (LOSSLESS if is_lossless else codecs[0])]
    encoders.check_encoder(encoder, dict(options.encoder_option))
    return encoder


def _encoding(
    video: Video,
    encoder: str,
    options: UpscaleOptions,
    size: Size,
    aspect: Fraction,
    deinterlacing: Deinterlacing,
) -> Encoding:
    properties = video.properties
    given = dict(options.encoder_option)
    if options.quality and (encoder not in TUNINGS or given.keys() & RATE_CONTROLS):
        raise ValueError(
            f"leave out --quality, and set that of {encoder} by --encoder-option alone"
        )
    pixel_format = encoders.pixel_format_for(encoder, properties, given.pop("pix_fmt", None))
    height, width = encoders.size_for(pixel_format, size)
    if max(height, width) > MAX_SIDE:
        raise ValueError(f"{width}x{height} is too large for {encoder}")
    matrix, range_ = encoders.coding_for(pixel_format, properties)
    return Encoding(
        encoder=encoder,
        options=TUNINGS.get(encoder, Tuning()).options(options.quality or VIDEO_QUALITY, given),
        size=(height, width),
        pixel_aspect=aspect,
        pixel_format=pixel_format,
        matrix=matrix,
        range=range_,
        primaries=properties.primaries,
        transfer=properties.transfer,
        rate=1 / (1 / deinterlacing.rate).limit_denominator(65_535),  # the most for MPEG-4
        tick=deinterlacing.tick,
    )


def _try_one_frame(video: Video, output: Output) -> None:
    """Writes and reads a frame. An encoder that opens may still fail, or not suit the container."""
    file = io.BytesIO()
    with with_logged_cause():
        with closing(VideoWriter(file, video, output)) as writer:
            encoder = Encoder(output.encoding)
            image = FromRgb(output.encoding)(np.zeros((16, 16, 3), np.uint8))
            frames = encoder.encode(image, start=0, duration=1) + encoder.flush()
            writer.write(frames, np.zeros(1, np.int64), source_packets=())
        with av.open(io.BytesIO(file.getvalue()), "r") as written:
            if not any(written.decode(video=0)):
                raise ValueError(f"what {output.encoding.encoder} writes cannot be read back")


def _sample_of(model: nn.Module) -> list[int]:
    """Returns a few hundred values of its result for a fixed pattern."""
    blocks = (np.arange(8 * 8 * 3).reshape(8, 8, 3) * 89 % 200 + 28).astype(np.uint8)
    result = upscale_pixels(model, blocks.repeat(8, axis=0).repeat(8, axis=1)).ravel()
    return result[:: len(result) // 250].tolist()


def _encoder_notes(encoding: Encoding, wanted: Size) -> list[str]:
    notes = []
    height, width = encoding.size
    if encoding.size != wanted:
        notes.append(f"the result is {width}x{height}, as {encoding.codec} needs even sides")
    if encoding.encoder not in TUNINGS and not encoding.options:
        notes.append(f"{encoding.encoder} runs at its own quality, which --encoder-option changes")
    return notes


def _measured_notes(video: Video, encoding: Encoding) -> list[str]:
    notes = [] if video.properties.deep_grey else [DIM_NOTE]
    if encoding.codec != LOSSLESS:
        notes.append(f"{encoding.codec} is lossy. To keep its values, write .mkv with --codec ffv1")
    return notes


def _losses(video: Video, writer: VideoWriter, suffix: str) -> list[str]:
    streams = video.container.streams
    kept = {video.stream.index, *writer.tracks}
    kinds = Counter(stream.type for stream in streams if stream.index not in kept)
    if video.container.chapters():  # MP4 keeps them in a track, and they are copied
        kinds -= Counter(["data"])
    dropped = [f"{n} {kind} track{'s' if n > 1 else ''}" for kind, n in kinds.items()]
    late = count_streams(video.container) - len(streams)  # the survey has met them by now
    if late > 0:
        remedy = "ffmpeg -probesize 2G -analyzeduration 2G -i IN -map 0 -dn -c copy OUT.mkv"
        dropped.append(
            f"{late} of its tracks, for starting late. `{remedy}` makes a file that keeps them"
        )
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
                f"which {suffix} cannot hold, to {new}"
            )
    return notes
