"""Encodes frames beside the sound and subtitles of the video that they came from."""

from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

from lmlt_arch.videos.formats import CODECS, CONTAINERS
from lmlt_arch.videos.properties import FULL, RGB
from lmlt_arch.videos.pyav import EXACT, av
from lmlt_arch.videos.reading import Frame, Video
from lmlt_arch.videos.track_trials import AddTrack
from lmlt_arch.videos.tracks import Track

_ABOUT_A_TRACK = ("language", "title", "filename", "mimetype")
_ABOUT_THE_OLD_FILE = ("major_brand", "minor_version", "compatible_brands", "encoder")


@dataclass(frozen=True)
class Encoding:
    suffix: str
    codec: str
    quality: int
    size: tuple[int, int]  # height, width
    pixel_aspect: Fraction
    strip: bool
    tracks: dict[int, AddTrack]  # by their index in the source


class VideoWriter:
    """Writes a video. It writes the header at once, so an unsuitable container fails early."""

    def __init__(self, file: Path | IO[bytes], source: Video, encoding: Encoding) -> None:
        self.source = source
        self.encoding = encoding
        self.durations: dict[int, int] = {}
        self.refused = 0  # of the copied packets
        self.converter = av.video.reformatter.VideoReformatter()
        self.muxer = CONTAINERS[encoding.suffix][0]
        tags = {} if encoding.strip else source.container.metadata
        tags = {key: text for key, text in tags.items() if key.lower() not in _ABOUT_THE_OLD_FILE}
        self.container = av.open(
            str(file.absolute()) if isinstance(file, Path) else file,
            "w",
            self.muxer,
            container_options=self._muxer_options(tags, isinstance(file, Path)),
        )
        self.container.metadata.update(tags)
        chapters = source.container.chapters()
        if encoding.strip:
            chapters = [chapter | {"metadata": {}} for chapter in chapters]
        self.container.set_chapters(chapters)
        self.stream = self._video_stream()
        wanted = dict(encoding.tracks)
        if self.muxer == "matroska" and not encoding.strip:
            wanted |= {font.index: Track for font in source.container.streams.attachments}
        self.tracks: dict[int, Track] = {}
        for index, add_track in wanted.items():
            original = source.container.streams[index]
            self.tracks[index] = add_track(self.container, original)
            self._describe(self.tracks[index].stream, original)
        self.container.start_encoding()
        self.chroma_siting: Any = None

    def _muxer_options(self, tags: dict[str, str], on_disk: bool) -> dict[str, str]:
        if self.muxer not in ("mp4", "mov"):
            return {}
        phones = any(key.startswith("com.") for key in tags)  # their keys are otherwise dropped
        flags = ("+faststart" if on_disk else "") + ("+use_metadata_tags" if phones else "")
        # A late start is stored in this unit, which is otherwise a millisecond.
        return {"movie_timescale": "90000"} | ({"movflags": flags} if flags else {})

    def _video_stream(self) -> Any:
        source = self.source
        properties = self.source.properties
        encoding = self.encoding
        codec = CODECS[encoding.codec]
        siting = {"chroma_sample_location": "left"} if codec.rate_factors else {}
        stream = self.container.add_stream(
            codec.encoder,
            source.rate.limit_denominator(100_000),
            codec.options_for(encoding.quality) | siting,
            time_base=source.stream.time_base,
        )
        context = stream.codec_context
        context.height, context.width = encoding.size
        context.sample_aspect_ratio = encoding.pixel_aspect
        context.thread_type = "AUTO"
        context.color_primaries = properties.primaries
        context.color_trc = properties.transfer
        if codec.rate_factors is None and properties.deep_grey:
            context.pix_fmt = "gray16le"
            context.color_range = FULL
        elif codec.rate_factors is None:
            context.pix_fmt = "gbrp16le" if properties.deep else "bgr0"
            context.colorspace = RGB
            context.color_range = FULL
        else:
            context.pix_fmt = "yuv420p10le" if properties.deep else "yuv420p"
            context.colorspace = properties.matrix
            context.color_range = properties.range
        if encoding.codec == "hevc" and self.muxer != "matroska":
            context.codec_tag = "hvc1"  # Apple's players take no other
        self._describe(stream, source.stream)
        return stream

    def _describe(self, stream: Any, original: Any) -> None:
        stream.disposition = original.disposition.value
        kept = ("language",) if self.encoding.strip else _ABOUT_A_TRACK
        stream.metadata.update({k: v for k, v in original.metadata.items() if k.lower() in kept})

    def add(self, items: list[Any]) -> None:
        """Writes frames, and packets of the copied streams."""
        for item in items:
            if isinstance(item, Frame):
                self._add_frame(item)
            elif item.stream.index in self.tracks:
                try:
                    for packet in self.tracks[item.stream.index].packets_for(item):
                        self.container.mux(packet)
                except (av.ArgumentError, av.InvalidDataError):  # out of order, or corrupt
                    self.refused += 1

    def _add_frame(self, item: Frame) -> None:
        context = self.stream.codec_context
        if context.pix_fmt == "gray16le":  # FFmpeg's conversion from RGB is not exact
            frame = av.VideoFrame.from_ndarray(item.pixels[..., 0].copy(), "gray16le")
        else:
            layout = "rgb48le" if item.pixels.itemsize > 1 else "rgb24"
            frame = av.VideoFrame.from_numpy_buffer(item.pixels, layout)
        frame = self._with_chroma_at_left(frame)
        frame.colorspace = context.colorspace  # the one to convert to: RGB itself has none
        frame = self.converter.reformat(
            frame,
            context.width,
            context.height,
            context.pix_fmt,
            src_color_range=FULL,
            dst_color_range=context.color_range,
            interpolation=EXACT,
            threads=1,
        )
        frame.pts = item.start
        frame.time_base = self.source.stream.time_base
        self.durations[item.start] = item.duration
        self._encode(frame)

    def _with_chroma_at_left(self, frame: Any) -> Any:
        """Sites chroma on the left pixel, as players expect. Only a filter can ask for that."""
        if self.chroma_siting is None:
            graph = av.filter.Graph()
            self.chroma_siting = graph
            source = graph.add_buffer(template=frame, time_base=self.source.stream.time_base)
            setting = graph.add("setparams", "chroma_location=left")
            sink = graph.add("buffersink")
            graph.link_nodes(source, setting, sink).configure()
        self.chroma_siting.push(frame)
        return self.chroma_siting.pull()

    def _encode(self, frame: Any) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = self.durations.pop(packet.pts, 0)  # or the last frame has none
            self.container.mux(packet)

    def finish(self) -> None:
        self._encode(None)
        for track in self.tracks.values():
            self.container.mux(track.flush())
        self.container.close()

    def close(self) -> None:
        with suppress(av.FFmpegError, OSError):  # the failure that led here says more
            self.container.close()
