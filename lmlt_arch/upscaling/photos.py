"""Upscales one image file, which may be an animation or a stack."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.memory import host_memory_bytes
from lmlt_arch.engine.canvas import Progress
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.images.decoders import Header
from lmlt_arch.images.formats import DEFAULT_QUALITY, FORMATS, Format, format_of
from lmlt_arch.images.measured import is_measured
from lmlt_arch.images.raster import Pixels, Raster
from lmlt_arch.images.reading import check_size, read_frames, read_header, read_tags
from lmlt_arch.images.writing import WriteOptions
from lmlt_arch.upscaling.images import white_level_of
from lmlt_arch.upscaling.in_flight import Upscaling, start_upscaling
from lmlt_arch.upscaling.options import Size, UpscaleOptions
from lmlt_arch.upscaling.pixels import resized
from lmlt_arch.weights.names import MEASURED_DETAIL, MOVING_DETAIL, STILL_DETAIL

# It returns the network for a wanted factor, and for the detail that suits the input by default.
ModelFor = Callable[[float | None, float], nn.Module]
DIM_NOTE = "it is dim, so it is upscaled as measured data, which keeps its values and its noise"
_BYTES_PER_PIXEL = {"AVIF": 48, "WebP": 16, "GIF": 16}


@dataclass(frozen=True)
class PhotoJob:
    source: Path
    target: Path
    options: UpscaleOptions
    model: nn.Module
    measured_model: Callable[[], nn.Module]  # for an image that turns out to be dim
    measured: bool  # whether that is known of all its images beforehand
    format: Format
    header: Header
    frames: int  # that are kept
    notes: list[str]

    @property
    def work(self) -> float:
        return self.frames * self.header.height * self.header.width

    @property
    def upscaled_pixels(self) -> int:
        return self.header.height * self.header.width * geometry_of(self.model).scale ** 2

    @property
    def peak_bytes(self) -> int:
        """About how much memory one of its results takes while it is encoded."""
        per_pixel = _BYTES_PER_PIXEL.get(self.format.name, 16 if self.header.deep else 8)
        return self.upscaled_pixels * per_pixel

    def read(self) -> Iterator[Raster]:
        return islice(read_frames(self.source, self.options.max_pixels), self.frames)

    def write_options(self, first: Raster) -> WriteOptions:
        old = first.pixels.shape[0], first.pixels.shape[1]
        tags = read_tags(self.source).resized(old, self._size(first))
        tags = (tags.stripped() if self.options.strip else tags).limited_to(self.format)
        quality = self.options.quality or DEFAULT_QUALITY
        lossless = self.header.lossless_webp and self.format.name == "WebP"
        lossless = lossless and not self.options.quality
        return WriteOptions(
            format=self.format,
            quality=quality,
            tags=tags,
            frames=self.frames,
            plays=self.header.plays or 0,
            lossless=lossless,
        )

    def upscale(
        self, images: Iterable[Raster], progress: Progress, note: Callable[[str], None]
    ) -> Iterator[tuple[Raster, Upscaling]]:
        """Starts on each image in turn. `finished` takes what it yields."""
        is_noted = False
        for index, image in enumerate(images):

            def within(done: float, index: int = index) -> None:
                progress((index + done) / self.frames)

            if not self.format.deep:  # 16 bits of the result would take twice the memory
                image = image.in_8_bits()
            is_page = self.header.plays is None
            measured = is_measured([image.pixels], self.measured) if is_page else self.measured
            is_dim = measured and not self.header.measured
            if is_dim and not is_noted and not white_level_of(self.model, self.options.white_level):
                note(f"{self.source}: {DIM_NOTE}.")
                is_noted = True
            model = self.measured_model() if measured else self.model
            yield image, start_upscaling(model, image.pixels, self.options, measured, within)
            within(1)

    def finished(self, image: Raster, upscaled: Pixels) -> Raster:
        """Returns the result at the wanted size, with the properties of its input."""
        size = self._size(image)
        own = None if self.options.strip else image.resolution
        resolution = own and own.resized(image.pixels.shape, size)
        return replace(image, pixels=resized(upscaled, size), resolution=resolution)

    def _size(self, image: Raster) -> Size:
        height, width, _ = image.pixels.shape
        return self.options.size(height, width, geometry_of(self.model).scale, self.source)


def photo_job(source: Path, target: Path, options: UpscaleOptions, model_for: ModelFor) -> PhotoJob:
    """Plans one file from its header, and refuses what can be known before the network runs."""
    header = read_header(source)
    format_ = format_of(target) or FORMATS["png"]
    animated = header.plays is not None
    sides = (header.height, header.width)
    frames = header.frames if (format_.animations if animated else format_.pages) else 1
    held = frames if animated else 1  # pages are written one by one
    check_size(header.width, header.height, options.max_pixels, source, held)
    detail = MOVING_DETAIL if animated and frames > 1 else STILL_DETAIL
    measured = header.measured
    if animated:
        shown = islice(read_frames(source, options.max_pixels), frames)
        measured = is_measured((frame.pixels for frame in shown), measured)
    measured_model = partial(model_for, options.factor(*sides), MEASURED_DETAIL)
    model = measured_model() if measured else model_for(options.factor(*sides), detail)
    scale = geometry_of(model).scale
    _check_room(options.size(*sides, scale, source), format_, target)
    notes = [f"dropped {part}" for part in header.unread] + options.stretch_note(*sides, scale)
    if frames < header.frames:
        kind, holder = ("frames", "png") if animated else ("pages", "tif")
        notes.append(
            f"dropped {header.frames - 1} of its {header.frames} {kind}, as {format_.name} "
            f"holds one. --format {holder} keeps them"
        )
    if header.deep and not format_.deep:
        notes.append(f"rounded its values to the 8 bits of {format_.name}. PNG and TIFF keep them")
    if frames > 1 and header.plays and format_.name == "AVIF":
        notes.append("dropped its number of repeats, as an AVIF always loops")
    job = PhotoJob(
        source=source,
        target=target,
        options=options,
        model=model,
        measured_model=measured_model,
        measured=measured,
        format=format_,
        header=header,
        frames=frames,
        notes=notes,
    )
    if held * job.upscaled_pixels > host_memory_bytes():
        raise MemoryError
    if header.alpha and not format_.alpha and next(job.read()).transparent:
        raise UserError(
            f"Cannot write {target}: {format_.name} has no transparency. Use PNG, WebP or TIFF."
        )
    return job


def _check_room(size: Size, format_: Format, target: Path) -> None:
    height, width = size
    if max(size) > format_.max_side:
        limit = f"{format_.max_side:,} pixels a side"
    elif height * width > format_.max_area:
        limit = f"{format_.max_area:,} pixels"
    else:
        return
    raise UserError(
        f"Cannot write {target}: it would be {width}x{height}, and {format_.name} ends at {limit}. "
        "Use TIFF, or a smaller --outscale."
    )
