"""Upscales files, reading and writing while the network runs. One failure stops no other file."""

import io
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from lmlt_arch.common.errors import UserError, cause_of
from lmlt_arch.common.files import atomic, write_atomically
from lmlt_arch.common.memory import is_out_of_gpu_or_host_memory
from lmlt_arch.common.threads import ahead, background
from lmlt_arch.engine.canvas import NotFinite
from lmlt_arch.images.raster import Raster
from lmlt_arch.images.reading import pillow_limit
from lmlt_arch.images.writing import WriteOptions, write_images
from lmlt_arch.upscaling.console import Console
from lmlt_arch.upscaling.options import UpscaleOptions
from lmlt_arch.upscaling.photos import ModelFor, PhotoJob, photo_job
from lmlt_arch.videos.formats import is_video

if TYPE_CHECKING:
    from lmlt_arch.upscaling.videos import VideoJob

_OVERLAPPED_PIXELS = 40_000_000  # a larger output is the only one in memory


def upscale_files(
    targets: dict[Path, Path], options: UpscaleOptions, model_for: ModelFor, console: Console
) -> None:
    with pillow_limit(options.max_pixels):
        photos: list[PhotoJob] = []
        videos: list[VideoJob] = []
        for source, target in targets.items():
            with _reporting_failure(source, console):
                if is_video(source):
                    from lmlt_arch.upscaling.videos import video_job

                    videos.append(video_job(source, target, options, model_for))
                else:
                    photos.append(photo_job(source, target, options, model_for))
        jobs: list[PhotoJob | VideoJob] = [*photos, *videos]
        for job in jobs:
            for note in job.notes:
                console.note(f"{job.source}: {note}.")
        console.expect([job.work for job in jobs])
        _upscale_photos(photos, console)
        for video in videos:
            with _reporting_failure(video.source, console):
                console.begin(video.source)
                corruption = video.run(console.progress)
                console.wrote()
                if corruption:
                    console.failed(
                        f"{video.source} is corrupt: {corruption}. The rest was upscaled."
                    )


def _upscale_photos(jobs: list[PhotoJob], console: Console) -> None:
    with background(1) as readers, background(1) as pool, closing(_Writer(pool, console)) as writer:
        for job, read in zip(jobs, ahead(readers, _start_reading, jobs, 1), strict=True):
            if job.upscaled_pixels > _OVERLAPPED_PIXELS or job.frames > 1:
                writer.wait()
            console.begin(job.source)
            with _reporting_failure(job.source, console):
                write_options, images = read.result()
                if write_options.tags.dropped:
                    console.note(f"{job.source}: dropped {'; '.join(write_options.tags.dropped)}.")
                upscaled = job.upscale(images, console.progress, console.note)
                if job.frames == 1:
                    writer.start(job, list(upscaled), write_options)
                else:
                    with atomic(job.target, job.options.force) as draft, draft.open("w+b") as file:
                        write_images(upscaled, file, write_options)
                    console.wrote()
            if job.upscaled_pixels > _OVERLAPPED_PIXELS:
                writer.wait()
        writer.wait()


def _start_reading(job: PhotoJob) -> tuple[WriteOptions, Iterator[Raster]]:
    images = job.read()
    first = next(images)
    return job.write_options(first), chain([first], images if job.frames > 1 else ())


class _Writer:
    """Writes finished images in a thread. Once it is closed, it opens no further file."""

    def __init__(self, pool: Executor, console: Console) -> None:
        self.pool = pool
        self.console = console
        self.disk = threading.Lock()
        self.closed = False
        self.pending: tuple[Path, Future[None]] | None = None

    def start(self, job: PhotoJob, images: list[Raster], write_options: WriteOptions) -> None:
        self.wait()
        self.pending = job.source, self.pool.submit(self._write, job, images, write_options)

    def wait(self) -> None:
        if self.pending:
            source, writing = self.pending
            self.pending = None
            with _reporting_failure(source, self.console):
                writing.result()
                self.console.wrote()

    def _write(self, job: PhotoJob, images: list[Raster], write_options: WriteOptions) -> None:
        handed_over = (images.pop() for _ in range(len(images)))  # so that it can be freed
        content = io.BytesIO()
        write_images(handed_over, content, write_options)
        with self.disk:
            if not self.closed:
                write_atomically(job.target, content.getbuffer(), job.options.force)

    def close(self) -> None:
        with self.disk:
            self.closed = True


@contextmanager
def _reporting_failure(source: Path, console: Console) -> Iterator[None]:
    try:
        yield
    except NotFinite as error:
        console.failed(f"Cannot upscale {source}. {error}")
    except UserError as error:
        console.failed(str(error))
    except Exception as error:  # encoders and networks fail in many ways
        if is_out_of_gpu_or_host_memory(error):
            console.failed(f"There is not enough memory to upscale {source}.")
        else:
            console.failed(f"Cannot upscale {source}: {cause_of(error)}")
