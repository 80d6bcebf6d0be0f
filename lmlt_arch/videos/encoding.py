"""Chooses and opens the encoder, and encodes frames into packets that keep their own times."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from lmlt_arch.common.errors import suggestion
from lmlt_arch.videos.formats import LOSSLESS
from lmlt_arch.videos.properties import FULL, RGB, StreamProperties
from lmlt_arch.videos.pyav import av, with_logged_cause

_HOLD_THE_PIXEL_ASPECT = ("h264", "hevc")  # in their own streams
_COLOUR_KEYS = ("colorspace", "color_range", "chroma_sample_location", "pixel_format")


@dataclass(frozen=True)
class CodedFrame:
    data: bytes
    start: int  # in the output's ticks
    duration: int
    is_keyframe: bool


@dataclass(frozen=True)
class Encoding:
    encoder: str
    options: dict[str, str]
    size: tuple[int, int]  # height, width
    pixel_aspect: Fraction
    pixel_format: str
    matrix: int
    range: int
    primaries: int
    transfer: int
    rate: Fraction
    tick: Fraction

    @property
    def codec(self) -> str:
        return av.Codec(self.encoder, "w").canonical_name

    def open(self, context: Any = None) -> Any:
        """Opens the encoder, in a stream's codec context or in a new one."""
        context = context or av.CodecContext.create(self.encoder, "w")
        context.height, context.width = self.size
        context.sample_aspect_ratio = self.pixel_aspect
        context.pix_fmt = self.pixel_format
        context.colorspace = self.matrix
        context.color_range = self.range
        context.color_primaries = self.primaries
        context.color_trc = self.transfer
        context.framerate = self.rate
        context.time_base = 1 / self.rate  # it counts frames, since not all take any other unit
        context.bit_rate = av.CodecContext.create(self.encoder, "w").bit_rate or 0
        context.thread_type = "AUTO"
        context.flags |= av.codec.context.Flags.global_header
        siting = {"chroma_sample_location": "left"} if any(_halved_sides(self.pixel_format)) else {}
        context.options = self.options | siting
        try:
            with with_logged_cause():
                context.open()
        except ValueError as error:
            raise ValueError(f"{self.encoder} cannot be opened: {error}") from None
        if context.options:  # those that it did not take
            raise ValueError(f"{self.encoder} has no option {', '.join(context.options)}")
        return context


def check_encoder(name: str, options: dict[str, str]) -> None:
    names = [each for each in sorted(av.codecs_available) if _encodes_video(each)]
    if name not in names:
        raise ValueError(f"PyAV has no video encoder {name}. {suggestion(name, names)}")
    for key in _COLOUR_KEYS:
        if key in options:
            raise ValueError(f"{key} is set to fit the pixels. Only their pix_fmt can be chosen")


def _encodes_video(name: str) -> bool:
    try:
        return av.Codec(name, "w").type == "video"
    except ValueError:
        return False


def holds_pixel_aspect(encoder: str) -> bool:
    return av.Codec(encoder, "w").canonical_name in _HOLD_THE_PIXEL_ASPECT


def pixel_format_for(encoder: str, source: StreamProperties, named: str | None) -> str:
    """Returns the format that was named, or else the encoder's nearest to our usual one."""
    if encoder == LOSSLESS and source.deep:
        usual = "gray16le" if source.grey else "gbrp16le"
    elif encoder == LOSSLESS:
        usual = "bgr0"
    else:
        usual = "yuv420p10le" if source.deep else "yuv420p"
    taken = [each.name for each in av.Codec(encoder, "w").video_formats or ()]
    wanted = named or usual
    if not named and "yuvj420p" in taken[:1]:  # JPEG has only the full range
        return taken[0]
    if wanted in taken or not taken:
        return av.VideoFormat(wanted).name
    if named:
        raise ValueError(f"{encoder} takes no pix_fmt {named}. {suggestion(named, taken)}")
    return av.codec.find_best_pix_fmt_of_list(taken, usual)[0].name


def coding_for(pixel_format: str, source: StreamProperties) -> tuple[int, int]:
    """Returns the colour matrix and the range of the output."""
    if av.VideoFormat(pixel_format).is_rgb:
        return RGB, FULL
    is_full = pixel_format.startswith(("gray", "yuvj"))
    return source.matrix, FULL if is_full else source.range


def size_for(pixel_format: str, size: tuple[int, int]) -> tuple[int, int]:
    """Makes a side even where colour is stored for pairs of rows or columns."""
    halves_rows, halves_columns = _halved_sides(pixel_format)
    height, width = size
    return height + height % 2 * halves_rows, width + width % 2 * halves_columns


def _halved_sides(pixel_format: str) -> tuple[bool, bool]:
    format_ = av.VideoFormat(pixel_format)
    return format_.chroma_height(2) == 1, format_.chroma_width(2) == 1


class Encoder:
    """Encodes one part of a video, which starts with a keyframe and refers to no other part."""

    def __init__(self, encoding: Encoding) -> None:
        self.context = encoding.open()
        self.count = 0
        self.times: dict[int, tuple[int, int]] = {}  # of the frames that it still holds

    def encode(self, image: Any, start: int, duration: int) -> list[CodedFrame]:
        image.pts = self.count
        image.time_base = self.context.time_base
        self.times[self.count] = start, duration
        self.count += 1
        return self._coded(image)

    def flush(self) -> list[CodedFrame]:
        frames = self._coded(None)
        if self.times:
            raise ValueError(f"{self.context.name} dropped {len(self.times):,} frames")
        return frames

    def _coded(self, image: Any) -> list[CodedFrame]:
        frames = []
        for packet in self.context.encode(image):
            if packet.size:
                start, duration = self.times.pop(packet.pts)
                frames.append(CodedFrame(bytes(packet), start, duration, packet.is_keyframe))
        return frames
