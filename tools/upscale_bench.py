"""Measures `basicsr upscale` on a 12-megapixel photo and on videos, all made from one photo.

Usage: python tools/upscale_bench.py PHOTO [photos] [videos]
"""

import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image

import lmlt_arch
from lmlt_arch.cli import main as basicsr
from lmlt_arch.engine.timing import alternate

ROUNDS = 5
OUTPUTS = ["a.png", "a.jpg", "a.tif", "a.jpg --outscale 3", "a.webp"]
# Width, height, frames, scale and codec.
VIDEOS = [(320, 180, 90, 4, codec) for codec in ("h264", "hevc", "vp9", "av1")]
VIDEOS += [(640, 360, 30, scale, "h264") for scale in (4, 2)]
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


def main(photo: str, *parts: str) -> None:
    image = Image.open(photo).convert("RGB")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["SVT_LOG"] = "1"
        for part in parts or ("photos", "videos"):
            {"photos": photos, "videos": videos}[part](image)


if __name__ == "__main__":
    main(*sys.argv[1:])
