"""The containers, codecs and settings of video, apart from the library that handles them."""

from dataclasses import dataclass, field
from pathlib import Path

VIDEO_QUALITY = 90
LOSSLESS = "ffv1"
MAX_SIDE = 16_384
# The ways to deinterlace.
AUTO = "auto"
OFF = "off"
FIELDS = "fields"
FRAMES = "frames"
TELECINE = "telecine"
MATCH = "match"
DEINTERLACING = (AUTO, OFF, FIELDS, FRAMES, TELECINE, MATCH)


@dataclass(frozen=True)
class Tuning:
    """What we set for an encoder, unless the user does."""

    quality_key: str | None = None  # its option for a constant quality
    quality_values: tuple[int, int] = (0, 0)  # of that option, at a --quality of 0 and of 100
    speed: dict[str, str] = field(default_factory=dict)  # fast, to leave the cores to the network
    always: dict[str, str] = field(default_factory=dict)

    def options(self, quality: int, given: dict[str, str]) -> dict[str, str]:
        ours = dict(self.always)
        if "preset" not in given:
            ours |= self.speed
        if self.quality_key and not given.keys() & RATE_CONTROLS:
            worst, best = self.quality_values
            ours |= {self.quality_key: str(round(worst + (best - worst) * quality / 100)), "b": "0"}
        return ours | given


RATE_CONTROLS = {"b", "crf", "cq", "qp", "global_quality", "lossless"}  # ours would override them
CODECS = {
    "h264": "libx264",
    "hevc": "libx265",
    "vp9": "libvpx-vp9",
    "av1": "libsvtav1",
    LOSSLESS: "ffv1",
}
_X264 = {"preset": "superfast", "mbtree": "1", "rc-lookahead": "10"}  # as small as veryfast's
# Its `info` would name the number of threads in the header, which must be the same on resuming.
_X265 = {"x265-params": "log-level=error:info=0"}
TUNINGS = {
    "libx264": Tuning("crf", (48, 15), _X264),
    "libx265": Tuning("crf", (50, 17), {"preset": "ultrafast"}, _X265),
    "libvpx-vp9": Tuning("crf", (63, 20), {"deadline": "realtime", "cpu-used": "8", "row-mt": "1"}),
    "libsvtav1": Tuning("crf", (63, 20), {"preset": "9"}),
    "ffv1": Tuning(always={"level": "3"}),
    "h264_nvenc": Tuning("cq", (48, 15)),
    "hevc_nvenc": Tuning("cq", (50, 17)),
    "av1_nvenc": Tuning("cq", (63, 20)),
}
# FFmpeg's name for each, and its codecs, of which the first is the default.
CONTAINERS = {
    ".mp4": ("mp4", ("h264", "hevc", "av1", "vp9")),
    ".m4v": ("mp4", ("h264", "hevc")),
    ".mov": ("mov", ("h264", "hevc")),
    ".mkv": ("matroska", tuple(CODECS)),
    ".webm": ("webm", ("vp9", "av1")),
}
_ONLY_READ = (
    ".avi",
    ".ts",
    ".mts",
    ".m2ts",
    ".mpg",
    ".mpeg",
    ".vob",
    ".wmv",
    ".flv",
    ".3gp",
    ".ogv",
)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in (*CONTAINERS, *_ONLY_READ)
