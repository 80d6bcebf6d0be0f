"""Upscales files, reading and writing while the network runs. One failure stops no other file."""

import io
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from lmlt_arch.common.errors import UserError, cause_of
from lmlt_arch.common.files import atomic, write_atomically
from lmlt_arch.common.memory import free_host_bytes, is_out_of_gpu_or_host_memory
from lmlt_arch.common.threads import ahead, background, usable_cores
from lmlt_arch.engine.canvas import NotFinite
from lmlt_arch.images.raster import Pixels, Raster
from lmlt_arch.images.reading import pillow_limit
from lmlt_arch.images.writing import WriteOptions, write_images
from lmlt_arch.upscaling.console import Console
from lmlt_arch.upscaling.in_flight import Upscaling, when_due
from lmlt_arch.upscaling.options import UpscaleOptions
from lmlt_arch.upscaling.photos import ModelFor, PhotoJob, photo_job
from lmlt_arch.videos.formats import is_video

if TYPE_CHECKING:
    from lmlt_arch.upscaling.videos import VideoJob

_MEMORY_SHARE = 1 / 4  # of the free memory, for the results that wait to be written
_Read = tuple[WriteOptions, Iterator[Raster]]


def upscale_files(
    targets: dict[Path, Path], options: UpscaleOptions, model_for: ModelFor, console: Console
) -> None:
    with pillow_limit(options.max_pixels):
        photos: list[PhotoJob] = []
        videos: list[VideoJob] = []
        for source, target in targets.items():
            with _reporting_failure(source, console):
                if is_video(source):
                    from lmlt_arch.upscaling.video_plan import video_job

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
                corruption = video.run(console.progress, console.note)
                console.wrote()
                if corruption:
                    console.failed(
                        f"{video.source} is corrupt: {corruption}. The rest was upscaled."
                    )


def _upscale_photos(jobs: list[PhotoJob], console: Console) -> None:
    cores = usable_cores()
    room = _MEMORY_SHARE * free_host_bytes()
    largest = max((job.peak_bytes for job in jobs), default=1)
    held = int(min(room / largest, cores + 1))  # results, beside the one that is being computed
    with (
        background(cores) as readers,
        background(cores) as pool,
        closing(_Writer(pool, console)) as writer,
    ):
        reads = ahead(readers, _start_reading, jobs, max(held, 1))
        for photo, upscaling in when_due(_started(jobs, reads, console)):
            with _reporting_failure(photo.job.source, console):
                writer.start(photo, [upscaling.result()])
            del upscaling  # the writer frees the result as soon as it can
            writer.wait_until(held)
        writer.wait_until(0)


@dataclass(frozen=True)
class _Photo:
    job: PhotoJob
    image: Raster
    write_options: WriteOptions


def _started(
    jobs: list[PhotoJob], reads: Iterator[Future[_Read]], console: Console
) -> Iterator[tuple[_Photo, Upscaling]]:
    """Starts on each photo. An animation or a stack is written here, one image after another."""
    for job, read in zip(jobs, reads, strict=True):
        console.begin(job.source)
        started = []
        with _reporting_failure(job.source, console):
            write_options, images = read.result()
            if write_options.tags.dropped:
                console.note(f"{job.source}: dropped {'; '.join(write_options.tags.dropped)}.")
            upscalings = job.upscale(images, console.progress, console.note)
            if job.frames == 1:
                started = [(_Photo(job, image, write_options), each) for image, each in upscalings]
            else:
                results = (job.finished(image, each.result()) for image, each in upscalings)
                with atomic(job.target, job.options.force) as draft, draft.open("w+b") as file:
                    write_images(results, file, write_options)
                console.wrote()
        if started:
            yield started.pop()


def _start_reading(job: PhotoJob) -> _Read:
    images = job.read()
    first = next(images)
    return job.write_options(first), chain([first], images if job.frames > 1 else ())


class _Writer:
    """Resizes and writes results in threads. Once it is closed, it opens no further file."""

    def __init__(self, pool: Executor, console: Console) -> None:
        self.pool = pool
        self.console = console
        self.disk = threading.Lock()
        self.closed = False
        self.pending: deque[tuple[Path, Future[None]]] = deque()

    def start(self, photo: _Photo, result: list[Pixels]) -> None:
        """Takes the result out of its list, so that it can be freed before the file is whole."""
        self.pending.append((photo.job.source, self.pool.submit(self._write, photo, result)))

    def wait_until(self, left: int) -> None:
        while len(self.pending) > left:
            source, writing = self.pending.popleft()
            with _reporting_failure(source, self.console):
                writing.result()
                self.console.wrote()

    def _write(self, photo: _Photo, result: list[Pixels]) -> None:
        job = photo.job
        handed_over = (job.finished(photo.image, result.pop()) for _ in range(len(result)))
        content = io.BytesIO()
        write_images(handed_over, content, photo.write_options)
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
