"""Measures `basicsr upscale` on photos and videos that are all made from one photo.

Usage: python tools/upscale_bench.py PHOTO [photos] [videos] [joints] [video-pace] [photo-pace]

The last two stand in a GPU whose network only waits. They show whether the rest keeps up with it.
"""

import contextlib
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import av
import numpy as np
import torch
from PIL import Image

import lmlt_arch
from lmlt_arch.cli import main as basicsr
from lmlt_arch.common.threads import usable_cores
from lmlt_arch.engine.timing import alternate
from lmlt_arch.images.raster import Pixels, Raster
from lmlt_arch.images.reading import read_image
from lmlt_arch.images.writing import encode_image
from lmlt_arch.upscaling.images import upscale_image
from lmlt_arch.upscaling.in_flight import Upscaling
from lmlt_arch.upscaling.options import UpscaleOptions
from lmlt_arch.upscaling.video_plan import video_job
from lmlt_arch.videos.colours import FromRgb, ToRgb
from lmlt_arch.videos.encoding import Encoder
from lmlt_arch.videos.reading import Video
from lmlt_arch.videos.writing import VideoWriter

ROUNDS = 3
NETWORK_TIMES = (0.25, 1.25, 2)  # as multiples of the slower of the decoder and the encoder
OUTPUTS = ["a.png", "a.jpg", "a.tif", "a.jpg --outscale 3", "a.webp"]
# Width, height, frames, scale and codec.
VIDEOS = [(320, 180, 90, 4, codec) for codec in ("h264", "hevc", "vp9", "av1")]
VIDEOS += [(640, 360, 30, 4, "h264")]
# A child's peak starts at its parent's size, so a small Python stands in between.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def in_a_process(words: str) -> str:
    command = [sys.executable, "-c", PEAK, sys.executable, "-m", "lmlt_arch", "upscale", "--force"]
    start = time.perf_counter()
    peak = int(subprocess.check_output([*command, *words.split()]))
    gigabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e9
    return f"{time.perf_counter() - start:6.1f} s {gigabytes:5.2f} GB  upscale {words}"


def photos(photo: Image.Image) -> None:
    tiled = np.pad(np.array(photo), [(0, 3000), (0, 4000), (0, 0)], "symmetric")[:3000, :4000]
    Path("two").mkdir()
    for name in ("photo.jpg", "two/a.jpg", "two/b.jpg"):
        Image.fromarray(tiled).save(name, quality=92)
    for words in (*(f"photo.jpg -o {output}" for output in OUTPUTS), "two -o out --format jpg"):
        print(in_a_process(words), flush=True)


def write_video(photo: Image.Image, width: int, height: int, frames: int) -> None:
    """A pan with a zoom and some noise, so that the encoder has real work."""
    noise = np.random.default_rng(0)
    with av.open("in.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": "20"}, width=width, height=height)
        for index in range(frames):
            phase = abs(index % 200 - 100) / 100
            left = 0.3 * phase * photo.width
            span = (0.5 + 0.1 * phase) * photo.width
            view = photo.resize((width, height), box=(left, 0, left + span, span * height / width))
            pixels = noise.normal(np.array(view), 3).clip(0, 255).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def network_alone(model: torch.nn.Module, frame: torch.Tensor, frames: int) -> None:
    for _ in range(frames):
        model(frame)


def quietly(words: str) -> None:
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        status = basicsr(words.split())
    if status:
        sys.exit(text.getvalue())


def videos(photo: Image.Image) -> None:
    for width, height, frames, scale, codec in VIDEOS:
        write_video(photo, width, height, frames)
        model = lmlt_arch.load(f"LMLT_Tiny_photo_x{scale}")
        frame = torch.rand(1, 3, height, width)
        words = f"upscale in.mp4 -o out.mp4 --force --device cpu --scale {scale} --codec {codec}"
        contenders = {
            "network": partial(network_alone, model, frame, frames),
            "command": partial(quietly, words),
        }
        seconds = alternate(contenders, ROUNDS, torch.device("cpu"))
        alone, whole = (frames / statistics.median(seconds[name]) for name in contenders)
        rates = f"{whole:.2f} of {alone:.2f} frames a second, {whole / alone:.0%}"
        print(f"{width}x{height} x{scale} {codec}: {rates}", flush=True)
    for frames in (100, 1000):
        write_video(photo, 320, 180, frames)
        print(in_a_process("in.mp4 -o out.mp4"), f"({frames} frames of 320x180)", flush=True)


def joints(photo: Image.Image) -> None:
    """Encodes the same upscaled frames in parts of several lengths, as saving them does."""
    frames = 240
    write_video(photo, 320, 180, frames)
    model = lmlt_arch.load("LMLT_Tiny_photo_x4")
    job = video_job(Path("in.mp4"), Path("out.mp4"), UpscaleOptions(), lambda *_: model)
    video = Video(Path("in.mp4"))
    to_rgb = ToRgb(video.properties)
    from_rgb = FromRgb(job.output.encoding)
    images = [from_rgb(upscale_image(model, to_rgb(frame))) for frame in video.frames()]
    for length in (frames, 60, 15):
        coded = []
        for first in range(0, frames, length):
            encoder = Encoder(job.output.encoding)
            for index in range(first, first + length):
                coded += encoder.encode(images[index], index, 1)
            coded += encoder.flush()
        starts = np.array([frame.start for frame in coded])
        VideoWriter(Path("out.mp4"), video, job.output).write(coded, starts, source_packets=())
        with av.open("out.mp4") as written:
            pairs = zip(written.decode(video=0), images, strict=True)
            errors = [np.square(a.to_ndarray() / 1 - b.to_ndarray()).mean() for a, b in pairs]
        scores = 10 * np.log10(255**2 / np.array(errors))
        size = f"{Path('out.mp4').stat().st_size / 1e6:.2f} MB"
        print(f"parts of {length}: {size}, {scores.mean():.2f} dB, worst {scores.min():.2f} dB")


class WaitingGpu:
    """Takes the place of `start_upscaling`. Like a GPU, it works off a queue, and uses no core."""

    def __init__(self, results: list[Pixels], seconds: float) -> None:
        self.results = itertools.cycle(results)
        self.seconds = seconds
        self.busy_until = 0.0

    def __call__(self, _: object, pixels: Pixels, *__: object) -> Upscaling:
        np.copy(pixels)  # as into pinned memory
        done_at = max(self.busy_until, time.perf_counter()) + self.seconds
        self.busy_until = done_at
        upscaled = next(self.results)

        def result() -> Pixels:
            time.sleep(max(done_at - time.perf_counter(), 0))
            return upscaled

        return Upscaling(result, lambda: time.perf_counter() >= done_at)


def report_pace(
    words: str, count: int, stages: dict[str, Callable[[], object]], results: list[Pixels]
) -> None:
    """Times each stage alone on `count` images, and the command with networks of several speeds."""

    def command(wait: float) -> None:
        gpu = WaitingGpu(results, wait)
        with (
            patch("lmlt_arch.upscaling.videos.start_upscaling", gpu),
            patch("lmlt_arch.upscaling.photos.start_upscaling", gpu),
        ):
            quietly(words)

    def milliseconds(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
        seconds = alternate(contenders, rounds, torch.device("cpu"))
        return {name: 1000 * statistics.median(own) / count for name, own in seconds.items()}

    alone = milliseconds(stages, 1)
    print(f"{words}, {count} images on {usable_cores()} cores. Milliseconds an image:")
    print(", ".join(f"{name} {each:.1f}" for name, each in alone.items()), flush=True)
    coders = {name: stages[name] for name in ("decoder", "encoder")}
    waits = [round(factor * max(alone[name] for name in coders)) for factor in NETWORK_TIMES]
    commands = {str(wait): partial(command, wait / 1000) for wait in waits}
    measured = milliseconds(coders | commands, ROUNDS)
    for wait in waits:
        limits = {"network": wait} | {name: measured[name] for name in coders}
        whole = measured[str(wait)]
        bare = ", ".join(f"{name} {each:.1f}" for name, each in limits.items())
        print(f"{bare}; command {whole:.1f}: {max(limits.values()) / whole:.0%}", flush=True)


def on_all_cores(work: Callable[[Any], object], items: list[Any], count: int) -> None:
    def keeping_nothing(item: Any) -> None:
        work(item)

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(keeping_nothing, repeated(items, count)))


def repeated(items: list[Any], count: int) -> Iterator[Any]:
    """Plays the items forwards and backwards in turn."""
    return itertools.islice(itertools.cycle(items + items[-2:0:-1]), count)


def video_pace(photo: Image.Image) -> None:
    frames = 480
    write_video(photo, 1920, 1080, frames)
    model = lmlt_arch.load("LMLT_Tiny_photo_x2")
    job = video_job(Path("in.mp4"), Path("out.mp4"), UpscaleOptions(), lambda *_: model)
    video = Video(Path("in.mp4"))
    to_rgb = ToRgb(video.properties)
    from_rgb = FromRgb(job.output.encoding)
    decoded = list(itertools.islice(video.frames(), 16))
    results = [upscale_image(model, to_rgb(frame)) for frame in decoded]
    images = list(map(from_rgb, results))

    def encode() -> None:
        encoder = Encoder(job.output.encoding)
        for index, image in enumerate(repeated(images, frames)):
            encoder.encode(image, index, 1)
        encoder.flush()

    stages: dict[str, Callable[[], object]] = {
        "decoder": lambda: deque(video.frames(), 0),
        "to RGB": partial(on_all_cores, to_rgb, decoded, frames),
        "from RGB": partial(on_all_cores, from_rgb, results, frames),
        "encoder": encode,
    }
    words = "upscale in.mp4 -o out.mp4 --force --device cpu --scale 2"
    report_pace(words, frames, stages, list(repeated(results, frames)))


def photo_pace(photo: Image.Image) -> None:
    count = 100
    Path("many").mkdir()
    small = photo.resize((1920, 1080))
    files = [Path(f"many/{index}.jpg") for index in range(count)]
    for file in files:
        small.save(file, quality=92)
    result = upscale_image(lmlt_arch.load("LMLT_Tiny_sharp_x2"), read_image(files[0]).pixels)
    for suffix in ("png", "jpg"):
        encode = partial(encode_image, path=Path(f"a.{suffix}"))
        stages: dict[str, Callable[[], object]] = {
            "decoder": partial(on_all_cores, read_image, files, count),
            "encoder": partial(on_all_cores, encode, [Raster(result)], count),
        }
        words = f"upscale many -o out --force --device cpu --scale 2 --format {suffix}"
        report_pace(words, count, stages, [result])


PARTS = {
    "photos": photos,
    "videos": videos,
    "joints": joints,
    "video-pace": video_pace,
    "photo-pace": photo_pace,
}


def main(photo: str, *parts: str) -> None:
    image = Image.open(photo).convert("RGB")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["SVT_LOG"] = "1"
        for part in parts or PARTS:
            PARTS[part](image)


if __name__ == "__main__":
    main(*sys.argv[1:])
