"""A film whose frames can be told apart, in the forms that discs and tapes give it."""

from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np
import skimage.data
from samples import ffmpeg

FILM_RATE = 24_000 / 1001
WIDTH = 96
HEIGHT = 64
MPEG2 = "-c:v mpeg2video -q:v 2 -g 12 -bf 2"
MARKED = "-flags +ildct+ilme -top 1"
# Frames stand for three fields and for two in turn, as a decoder times those of a film on DVD.
SOFT = "settb=1/90000,setpts=floor(N*2.5+0.5)*1501.5"
OWN_TIMES = "-fps_mode passthrough -enc_time_base 1/90000"
_AS_THE_FILM = {"format": "yuv420p", "dst_colorspace": "ITU601", "dst_color_range": "MPEG"}


@cache
def film(count):
    """A pan across a photo, as (count, H, W) of luma. It shows no view twice in 390 frames."""
    scene = cv2.GaussianBlur(skimage.data.camera(), (0, 0), 1) // 5 * 4 + 20
    steps = np.arange(count)
    lefts = np.abs(steps * 3 % 780 - 390)
    tops = 90 + np.abs(steps // 10 % 120 - 60)
    corners = zip(tops, lefts, strict=True)
    return np.array([scene[top : top + HEIGHT, left : left + WIDTH] for top, left in corners])


def source(count, rate="24000/1001"):
    """Returns ffmpeg's input for the film."""
    luma = film(count).reshape(count, -1)
    chroma = np.tile(np.repeat(np.uint8([120, 140]), luma.shape[1] // 4), (count, 1))
    Path(f"{count}.yuv").write_bytes(np.hstack([luma, chroma]).tobytes())
    return f"-s {WIDTH}x{HEIGHT} -r {rate} -i {count}.yuv"


def beeps(seconds):
    """Returns ffmpeg's input for a beep of 0.1 s in the middle of each second."""
    wave = "sin(6000*t)*between(mod(t\\,1)\\,0.5\\,0.6)/2"
    return f"-f lavfi -i 'aevalsrc={wave}:d={seconds}:s=48000'"


def telecined(name, count):
    ffmpeg(f"{source(count)} {beeps(count / FILM_RATE)} -vf telecine {MPEG2} {MARKED} {name}")
    return name


def played(file):
    """Returns the times of its frames, and their luma at the film's size."""
    with av.open(str(file)) as container:
        frames = [
            (frame.time, frame.to_ndarray(**_AS_THE_FILM)[: frame.height])
            for frame in container.decode(video=0)
        ]
    small = [cv2.resize(luma, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA) for _, luma in frames]
    return np.array([time for time, _ in frames]), np.array(small)


def recognised(frames, count):
    """Returns which frame of the film each one is, and its PSNR against that."""
    originals = film(count).astype(np.float32)
    errors = np.array([np.square(originals - frame).mean((1, 2)) for frame in frames])
    return errors.argmin(1), psnr(errors.min(1))


def psnr(squared_error):
    return 10 * np.log10(255**2 / np.maximum(squared_error, 1e-3))


def beep_times(file):
    with av.open(str(file)) as container:
        loud = []
        for frame in container.decode(audio=0):
            samples = np.abs(frame.to_ndarray()[0].astype(float))
            limit = 0.2 if frame.format.name.startswith("flt") else 2.0 ** (frame.format.bits - 3.3)
            loud.append(frame.time + np.flatnonzero(samples > limit) / frame.sample_rate)
    times = np.concatenate(loud)
    return times[np.diff(times, prepend=-1) > 0.2]
