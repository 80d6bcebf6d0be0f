"""Encoding frames beside the copied sound and subtitles of the video that they came from."""

from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

from lmlt_arch.videos.formats import CODECS, CONTAINERS
from lmlt_arch.videos.looks import FULL, RGB
from lmlt_arch.videos.pyav import EXACT, av
from lmlt_arch.videos.reading import Frame, Video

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
    mark: str


class Film:
    """Opening it writes the header, so whatever the container cannot hold shows at once."""

    def __init__(self, file: Path | IO[bytes], source: Video, encoding: Encoding) -> None:
        self.source, self.encoding, self.durations = source, encoding, dict[int, int]()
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
        self.container.set_chapters(source.container.chapters())
        self.stream = self._video_stream()
        fonts = source.container.streams.attachments if self.muxer == "matroska" else ()
        self.copies = {stream.index: self._copy(stream) for stream in (*source.copied, *fonts)}
        self.container.start_encoding()

    def _muxer_options(self, tags: dict[str, str], on_disk: bool) -> dict[str, str]:
        if self.muxer not in ("mp4", "mov"):
            return {}
        phones = any(key.startswith("com.") for key in tags)  # their keys are otherwise dropped
        flags = "+faststart" * on_disk + "+use_metadata_tags" * phones
        # A late start is stored in this unit, which is otherwise a millisecond.
        return {"movie_timescale": "90000"} | ({"movflags": flags} if flags else {})

    def _video_stream(self) -> Any:
        source, look, encoding = self.source, self.source.look, self.encoding
        codec = CODECS[encoding.codec]
        stream = self.container.add_stream(
            codec.encoder,
            source.rate.limit_denominator(100_000),
            codec.options_for(encoding.quality),
            time_base=source.stream.time_base,
        )
        context = stream.codec_context
        context.height, context.width = encoding.size
        context.sample_aspect_ratio, context.thread_type = encoding.pixel_aspect, "AUTO"
        context.color_primaries, context.color_trc = look.primaries, look.transfer
        if codec.rate_factors is None:
            context.pix_fmt = "gbrp16le" if look.deep else "bgr0"
            context.colorspace, context.color_range = RGB, FULL
        else:
            context.pix_fmt = "yuv420p10le" if look.deep else "yuv420p"
            context.colorspace, context.color_range = look.matrix, look.range
        if encoding.codec == "hevc" and self.muxer != "matroska":
            context.codec_tag = "hvc1"  # Apple's players take no other
        _describe(stream, source.stream)
        stream.metadata["encoder"] = encoding.mark
        return stream

    def _copy(self, original: Any) -> Any:
        try:
            stream = self.container.add_stream_from_template(original)
        except ValueError:
            kind, name = original.type, original.codec_context.codec.canonical_name
            holder = ".mp4" if name == "mov_text" else ".mkv"
            advice = f"Name an output that ends in {holder}"
            if holder == self.encoding.suffix:
                advice = "Convert it first, as with `ffmpeg -i IN -c:v copy -c:a flac OUT.mkv`"
            raise ValueError(
                f"{self.encoding.suffix} cannot hold the {name} {kind} of {self.source.path}. "
                f"{advice}"
            ) from None
        _describe(stream, original)
        return stream

    def add(self, items: list[Any]) -> None:
        """Frames, and packets of the copied streams."""
        for item in items:
            if isinstance(item, Frame):
                self._add_frame(item)
            else:
                item.stream = self.copies[item.stream.index]
                try:
                    self.container.mux(item)
                except av.ArgumentError:  # its time goes backwards, which no container takes
                    self.refused += 1

    def _add_frame(self, item: Frame) -> None:
        context, deep = self.stream.codec_context, item.pixels.itemsize > 1
        frame = av.VideoFrame.from_numpy_buffer(item.pixels, "rgb48le" if deep else "rgb24")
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
        frame.pts, frame.time_base = item.start, self.source.stream.time_base
        self.durations[item.start] = item.duration
        self._encode(frame)

    def _encode(self, frame: Any) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = self.durations.pop(packet.pts, 0)  # or the last frame has none
            self.container.mux(packet)

    def finish(self) -> None:
        self._encode(None)
        self.container.close()

    def close(self) -> None:
        with suppress(av.FFmpegError, OSError):  # the failure that led here says more
            self.container.close()


def _describe(stream: Any, original: Any) -> None:
    stream.disposition = original.disposition.value
    stream.metadata.update(
        {k: v for k, v in original.metadata.items() if k.lower() in _ABOUT_A_TRACK}
    )
