"""Enlarging files, reading and writing beside the network. One that fails loses no other."""

import io
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from lmlt_arch.common.errors import UserError, cause_of
from lmlt_arch.common.files import atomic, write_atomically
from lmlt_arch.common.pipeline import ahead, background
from lmlt_arch.engine.devices import is_out_of_gpu_or_host_memory
from lmlt_arch.images.raster import Raster
from lmlt_arch.images.reading import pillow_limit
from lmlt_arch.images.writing import Saving, write_images
from lmlt_arch.upscaling.options import UpscaleOptions
from lmlt_arch.upscaling.photos import ModelFor, PhotoJob, photo_job
from lmlt_arch.videos.formats import is_video

if TYPE_CHECKING:
    from lmlt_arch.upscaling.videos import VideoJob

_OVERLAPPED_PIXELS = 40_000_000  # a larger output is the only one in memory


class Report(Protocol):
    def note(self, text: str) -> None: ...

    def failed(self, text: str) -> None: ...

    def wrote(self) -> None: ...

    def expect(self, works: list[float]) -> None:
        """How much each of the coming files takes, in any one unit."""

    def begin(self, source: Path) -> None: ...

    def progress(self, done: float) -> None:
        """Within the file that was begun last."""


def upscale_files(
    targets: dict[Path, Path], options: UpscaleOptions, model_for: ModelFor, report: Report
) -> None:
    with pillow_limit(options.max_pixels):
        photos: list[PhotoJob] = []
        videos: list[VideoJob] = []
        for source, target in targets.items():
            with _alone(source, report):
                if is_video(source):
                    from lmlt_arch.upscaling.videos import video_job

                    videos.append(video_job(source, target, options, model_for))
                else:
                    photos.append(photo_job(source, target, options, model_for))
        jobs: list[PhotoJob | VideoJob] = [*photos, *videos]
        for job in jobs:
            for note in job.notes:
                report.note(f"{job.source}: {note}.")
        report.expect([job.work for job in jobs])
        _upscale_photos(photos, report)
        for video in videos:
            with _alone(video.source, report):
                report.begin(video.source)
                corruption = video.run(report.progress)
                report.wrote()
                if corruption:
                    report.failed(
                        f"{video.source} is damaged: {corruption}. The rest was enlarged."
                    )


def _upscale_photos(jobs: list[PhotoJob], report: Report) -> None:
    with background(1) as readers, background(1) as pool, closing(_Writer(pool, report)) as writer:
        for job, read in zip(jobs, ahead(readers, _start_reading, jobs, 1), strict=True):
            if job.upscaled_pixels > _OVERLAPPED_PIXELS or job.frames > 1:
                writer.wait()
            report.begin(job.source)
            with _alone(job.source, report):
                saving, images = read.result()
                if saving.tags.dropped:
                    report.note(f"{job.source}: dropped {'; '.join(saving.tags.dropped)}.")
                upscaled = job.upscale(images, report.progress)
                if job.frames == 1:
                    writer.start(job, list(upscaled), saving)
                else:
                    with atomic(job.target, job.options.force) as draft, draft.open("w+b") as file:
                        write_images(upscaled, file, saving)
                    report.wrote()
            if job.upscaled_pixels > _OVERLAPPED_PIXELS:
                writer.wait()
        writer.wait()


def _start_reading(job: PhotoJob) -> tuple[Saving, Iterator[Raster]]:
    images = job.read()
    first = next(images)
    return job.saving(first), chain([first], images if job.frames > 1 else ())


class _Writer:
    """Once closed, it has no file open and opens none, though it may still be encoding."""

    def __init__(self, pool: Executor, report: Report) -> None:
        self.pool, self.report = pool, report
        self.disk, self.closed = threading.Lock(), False
        self.pending: tuple[Path, Future[None]] | None = None

    def start(self, job: PhotoJob, images: list[Raster], saving: Saving) -> None:
        self.wait()
        self.pending = job.source, self.pool.submit(self._write, job, images, saving)

    def wait(self) -> None:
        if self.pending:
            (source, writing), self.pending = self.pending, None
            with _alone(source, self.report):
                writing.result()
                self.report.wrote()

    def _write(self, job: PhotoJob, images: list[Raster], saving: Saving) -> None:
        handed_over = (images.pop() for _ in range(len(images)))  # so that it can be freed
        write_images(handed_over, content := io.BytesIO(), saving)
        with self.disk:
            if not self.closed:
                write_atomically(job.target, content.getbuffer(), job.options.force)

    def close(self) -> None:
        with self.disk:
            self.closed = True


@contextmanager
def _alone(source: Path, report: Report) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        report.failed(str(error))
    except Exception as error:  # encoders and networks fail in many ways
        if is_out_of_gpu_or_host_memory(error):
            report.failed(f"There is not enough memory to enlarge {source}.")
        else:
            report.failed(f"Cannot enlarge {source}: {cause_of(error)}")
