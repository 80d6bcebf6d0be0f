"""The containers and codecs of video, apart from the library that handles them."""

from dataclasses import dataclass, field
from pathlib import Path

VIDEO_QUALITY = 90
LOSSLESS = "ffv1"


@dataclass(frozen=True)
class Codec:
    encoder: str
    rate_factors: tuple[int, int] | None  # its CRF at a quality of 0 and of 100; None if lossless
    options: dict[str, str] = field(default_factory=dict)  # fast, to leave the cores to the network
    max_side: int = 16_384
    holds_aspect: bool = False  # whether its own stream tells the shape of a pixel

    def options_for(self, quality: int) -> dict[str, str]:
        if self.rate_factors is None:
            return self.options
        worst, best = self.rate_factors
        return self.options | {"crf": str(round(worst + (best - worst) * quality / 100))}


_X264 = {"preset": "superfast", "mbtree": "1", "rc-lookahead": "10"}  # as small as veryfast's
_X265 = {"preset": "ultrafast", "x265-params": "log-level=error"}
CODECS = {
    "h264": Codec("libx264", (48, 15), _X264, holds_aspect=True),
    "hevc": Codec("libx265", (50, 17), _X265, holds_aspect=True),
    "vp9": Codec("libvpx-vp9", (63, 20), {"deadline": "realtime", "cpu-used": "8", "row-mt": "1"}),
    "av1": Codec("libsvtav1", (63, 20), {"preset": "9"}),
    LOSSLESS: Codec("ffv1", None, {"level": "3"}),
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
