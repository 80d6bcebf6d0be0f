"""The flags of `upscale` that apply to each output."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from lmlt_arch.common.errors import UserError
from lmlt_arch.images.formats import MAX_PIXELS
from lmlt_arch.videos.formats import AUTO

Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class UpscaleOptions:
    outscale: float | None = None
    width: int | None = None  # with `height` too, a box to fit into
    height: int | None = None
    quality: int | None = None
    codec: str | None = None
    encoder: str | None = None
    encoder_option: Sequence[tuple[str, str]] = ()
    deinterlace: str = AUTO
    start: Fraction = Fraction(0)  # in seconds
    duration: Fraction | None = None
    precision: str | None = None
    strip: bool = False
    ensemble: bool = False
    white_level: int | None = None
    force: bool = False
    max_pixels: int = MAX_PIXELS

    def factor(self, height: float, width: float) -> float | None:
        """Returns the wanted factor for an image of this size, or None for the network's own."""
        limits = [self.width and self.width / width, self.height and self.height / height]
        return min(filter(None, limits), default=self.outscale)

    def size(self, height: float, width: float, scale: int, name: object) -> Size:
        factor = self.factor(height, width) or scale
        limit = self.max_pixels * max(scale, 4) ** 2
        if height * factor * width * factor > limit:
            raise UserError(
                f"{name} would grow {factor:g} times, past the limit of {limit:,} pixels. "
                "--max-pixels raises it."
            )
        return max(int(height * factor + 0.5), 1), max(int(width * factor + 0.5), 1)

    def stretch_note(self, height: float, width: float, scale: int) -> list[str]:
        factor = self.factor(height, width) or scale
        note = f"the network upscales by {scale}, and the rest of {factor:.3g} is plain resizing"
        return [note] if factor > scale else []
