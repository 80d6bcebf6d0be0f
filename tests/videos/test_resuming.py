"""A video that is interrupted, and then finished by the same command."""

import errno
import random
import re
import shutil
import signal
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from forked import Forked, signals
from helpers import checkpoint, only_on_linux, tree, upscaler
from samples import ffmpeg
from videos.films import (
    FILM_RATE,
    MARKED,
    MPEG2,
    OWN_TIMES,
    SOFT,
    beep_times,
    beeps,
    film,
    played,
    psnr,
    recognised,
    source,
    telecined,
)
from videos.test_video import UNEVEN, packets, stream_of, times

from lmlt_arch.common.files import file_lock
from lmlt_arch.upscaling import videos
from lmlt_arch.videos import unfinished
from lmlt_arch.videos.reading import Video
from lmlt_arch.videos.writing import VideoWriter, decoding_times

INTERRUPTED = 130


@pytest.fixture(autouse=True)
def needs_ffmpeg(programs):
    programs("ffmpeg", "ffprobe")


@pytest.fixture
def run(upscale, monkeypatch):
    """Runs the command, with Ctrl-C after `stop` frames. Returns its text and its frame count."""
    start = videos.start_upscaling

    def run(*words, stop=None, status=0):
        frames = count()

        def until_stopped(*arguments):
            if next(frames) == stop:
                raise KeyboardInterrupt
            return start(*arguments)

        monkeypatch.setattr(videos, "start_upscaling", until_stopped)
        return upscale(*words, status=status if stop is None else INTERRUPTED), next(frames)

    return run


def is_as_if_unbroken():
    """Whether out.mkv has the pixels and the times of whole.mkv."""
    exactly = "-an -fps_mode passthrough -enc_time_base 1/1000 -f framemd5 -"
    return ffmpeg(f"-i out.mkv {exactly}") == ffmpeg(f"-i whole.mkv {exactly}")


def leftovers():
    return sorted(path.name for path in Path().iterdir() if re.search("unfin|partial", path.name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        f"-vf telecine {MPEG2} {MARKED} in.vob",
        f"-vf {SOFT} {OWN_TIMES} -g 9 in.mkv",
        f"-vf interlace {MPEG2} {MARKED} in.ts",
        "-vf phase=t -g 50 in.ts",
        f"{UNEVEN} -g 20 in.mp4",
        "-c:v libx264 -g 20 -c:a pcm_s16le in.avi",
        "-c:v libx265 -x265-params log-level=0:keyint=20 in.mp4",
        "-g 20 in.wmv",
    ],
)
def test_a_resumed_run_gives_the_same_frames_times_and_sound(form, run):
    ffmpeg(f"{source(160)} {beeps(6.6)} {form}")
    name = form.split()[-1]
    _, whole = run(name, "-o", "whole.mkv", "--codec", "ffv1")
    words = (name, "-o", "out.mkv", "--codec", "ffv1")
    stops = random.Random(form).sample(range(1, 38), 4)
    for stop in stops:
        assert "The same command goes on" in run(*words, stop=stop)[0]
        assert not Path("out.mkv").exists()
    text, rest = run(*words)
    assert "going on after" in text and rest == whole - sum(stops) and not leftovers()
    assert is_as_if_unbroken() and packets("out.mkv", "a") == packets("whole.mkv", "a")


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", ["a.mp4", "a.mkv", "a.mov --codec hevc", "a.webm", "a.mp4 --codec av1"]
)
def test_no_joint_shows_in_any_codec(words, run):
    ffmpeg(f"{source(60)} {UNEVEN} -qp 0 in.mp4")
    words = ("in.mp4", "-o", *words.split())
    out = words[2]
    run(*words)
    whole = Path(out).rename(f"whole_{out}")
    for stop in (17, 22):
        run(*words, stop=stop)
    run(*words)
    assert (
        times(out) == times(whole)
        and stream_of(out)["codec_name"] == stream_of(whole)["codec_name"]
    )
    joined, unbroken = (
        psnr(np.square(played(file)[1] / 1 - film(60)).mean((1, 2))) for file in (out, whole)
    )
    assert joined.min() > unbroken.min() - 1 and joined.mean() > unbroken.mean() - 0.5
    Path(out).unlink()
    for stop in (1, 2, 17, 1, 3):  # fewer frames than the encoder holds back
        run(*words, stop=stop)
    run(*words)
    assert times(out) == times(whole) and recognised(played(out)[1], 60)[0].tolist() == [*range(60)]


def test_frames_are_decoded_in_time_whatever_their_order():
    chance = random.Random(0)
    for _ in range(200):
        shown = np.cumsum([chance.randint(1, 3) for _ in range(chance.randint(1, 30))])
        order = np.argsort(np.arange(len(shown)) + [chance.uniform(0, 5) for _ in shown])
        decoded = decoding_times(shown[order])
        assert (np.diff(decoded) > 0).all() and (decoded <= shown[order]).all()


@pytest.mark.slow
def test_resuming_seeks_and_mistrusts_a_seek_that_gives_another_frame(run, monkeypatch):
    ffmpeg(f"{source(100)} -g 10 in.mp4")
    run("in.mp4", "-o", "whole.mkv", "--codec", "ffv1")
    words = ("in.mp4", "-o", "out.mkv", "--codec", "ffv1")
    run(*words, stop=55)
    frames_near = Video.frames_near
    seeks = []

    def a_frame_late(video, time):
        seeks.append(time)
        for frame in frames_near(video, time):
            frame.pts += 0 if time is None else frame.duration
            yield frame

    monkeypatch.setattr(Video, "frames_near", a_frame_late)
    assert run(*words)[1] == 45 and any(seeks)
    assert is_as_if_unbroken()


def test_work_from_another_input_or_other_settings_is_neither_used_nor_lost(run, weights):
    ffmpeg(f"{source(12)} -c:v rawvideo in.avi")
    words = ("in.avi", "-o", "out.mp4", "--force")
    run(*words, stop=5)
    for flags, difference in {
        "--quality 50": "size or encoding",
        "--height 100": "size or encoding",
        "--encoder-option tune=film": "size or encoding",
        "--deinterlace frames": "deinterlacing",
        "--duration 9": "--start or --duration",
        "--ensemble": "settings",
    }.items():
        text, frames = run(*words, *flags.split())
        assert f"differs in its {difference}." in text and frames == 12
    for file, other, difference in (
        (Path("in.avi"), with_one_pixel_changed("in.avi"), "input"),
        (Path(weights), Path(checkpoint(upscaler())).read_bytes(), "weights"),
    ):
        original = file.read_bytes()
        file.write_bytes(other)
        text, frames = run(*words)
        assert f"differs in its {difference}." in text and frames == 12
        file.write_bytes(original)
    run(*words, "--quality", 50, stop=3)
    assert leftovers() == ["out.mp4.unfinished", "out.mp4.unfinished-2"]
    assert run(*words)[1] == 7 and run(*words, "--quality", 50)[1] == 9 and not leftovers()


def with_one_pixel_changed(name):
    content = bytearray(Path(name).read_bytes())
    content[content.index(film(12)[2].tobytes()) + 500] ^= 1
    return content


def test_work_from_other_code_with_the_same_weights_is_not_used(run, monkeypatch):
    ffmpeg(f"{source(12)} in.mp4")
    run("in.mp4", "-o", "out.mp4", stop=5)
    shuffle = torch.nn.PixelShuffle.forward
    monkeypatch.setattr(torch.nn.PixelShuffle, "forward", lambda *call: 0.9 * shuffle(*call))
    text, frames = run("in.mp4", "-o", "out.mp4")
    assert "differs in its network" in text and frames == 12


@pytest.mark.parametrize("harm", ["cut short", "flipped", "no state", "bad state", "grown"])
@pytest.mark.slow
def test_harmed_work_never_reaches_the_output(harm, run):
    ffmpeg(f"{source(12)} in.mp4")
    run("in.mp4", "-o", "whole.mkv", "--codec", "ffv1")
    words = ("in.mp4", "-o", "out.mkv", "--codec", "ffv1")
    run(*words, stop=5)
    frames = Path("out.mkv.unfinished/frames.bin")
    state = frames.with_name("state.json")
    content = frames.read_bytes()
    if harm == "flipped":
        frames.write_bytes(content[:99] + bytes([content[99] ^ 1]) + content[100:])
        assert "were corrupt" in run(*words, status=1)[0]
    elif harm == "no state":
        state.unlink()
    elif harm == "bad state":
        state.write_bytes(state.read_bytes()[:50])
    else:
        frames.write_bytes(content[:-1] if harm == "cut short" else content + b"half a frame")
    assert run(*words)[1] == (7 if harm == "grown" else 12)
    assert is_as_if_unbroken() and not leftovers()


@pytest.mark.slow
def test_corrupt_frames_before_the_interruption_are_still_reported(run):
    ffmpeg(f"{source(100)} -c:v mjpeg in.avi")
    content = Path("in.avi").read_bytes()
    third = [found.start() for found in re.finditer(b"\xff\xd8\xff", content)][2]
    Path("in.avi").write_bytes(content[:third] + bytes(700) + content[third + 700 :])
    fault = re.search("is corrupt.*", run("in.avi", "-o", "whole.mp4", status=1)[0])[0]
    run("in.avi", "-o", "out.mp4", stop=70)
    assert fault in run("in.avi", "-o", "out.mp4", status=1)[0]


def test_a_disk_that_is_full_at_the_end_loses_no_frame(run, monkeypatch):
    ffmpeg(f"{source(12)} in.mp4")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(VideoWriter, "write", full)
        assert "No space left" in run("in.mp4", "-o", "out.mp4", status=1)[0]
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 9}))
        assert (
            "Joining the frames into out.mp4 needs" in run("in.mp4", "-o", "out.mp4", status=1)[0]
        )
    assert run("in.mp4", "-o", "out.mp4")[1] == 0 and len(times("out.mp4")) == 12


@pytest.mark.slow
def test_a_disk_that_fills_midway_leaves_no_hole(run, weights):
    ffmpeg(f"{source(60)} in.mp4")
    run("in.mp4", "-o", "whole.mkv", "--codec", "ffv1")
    words = ("in.mp4", "-o", "out.mkv", "--codec", "ffv1")
    prelude = f"""
import resource
from lmlt_arch.videos import unfinished
unfinished.SAVE_SECONDS = 0
resource.setrlimit(resource.RLIMIT_FSIZE, [{Path("whole.mkv").stat().st_size // 2}] * 2)
"""
    with Forked("upscale", *words, "--weights", weights, prelude=prelude) as process:
        assert "Cannot write out.mkv: File too large" in process.finish()
    assert 20 < run(*words)[1] < 40 and is_as_if_unbroken()


@pytest.mark.parametrize("stem", ["Zoë [1]", "é" * 120])
def test_any_name_is_resumed(stem, run):
    ffmpeg(f"{source(12)} in.mp4")
    run("in.mp4", "-o", f"{stem}.mp4", stop=5)
    assert run("in.mp4", "-o", f"{stem}.mp4")[1] == 7 and not leftovers()


def test_two_commands_do_not_share_the_work(run):
    ffmpeg(f"{source(12)} in.mp4")
    with file_lock(Path(".out.mp4.unfinished.lock")):
        assert "another command is writing it" in run("in.mp4", "-o", "out.mp4", status=1)[0]


def stopping(frames, number, save_seconds=unfinished.SAVE_SECONDS):
    """Returns the prelude of a process that sends itself a signal after that many frames."""
    return f"""
import itertools, os, signal
from lmlt_arch.upscaling import videos
from lmlt_arch.videos import unfinished
unfinished.SAVE_SECONDS = {save_seconds}
signal.signal(signal.SIGINT, signal.default_int_handler)
frames, start = itertools.count(), videos.start_upscaling
def until_stopped(*arguments):
    if next(frames) == {frames}:
        os.kill(os.getpid(), {int(number)})
    return start(*arguments)
videos.start_upscaling = until_stopped
"""


@pytest.mark.parametrize("number", signals("SIGINT", "SIGTERM", "SIGKILL"))
def test_a_signal_leaves_the_work_and_nothing_under_the_final_name(number, run, weights):
    ffmpeg(f"{source(60)} in.mp4")
    words = ("in.mp4", "-o", "out/a.mp4")
    is_kill = number == signal.SIGKILL
    prelude = stopping(40, number, save_seconds=0 if is_kill else 1000)
    with Forked("upscale", *words, "--weights", weights, prelude=prelude) as process:
        assert "Traceback" not in process.finish() and process.returncode in (128 + number, -number)
    assert not Path("out/a.mp4").exists()
    assert 20 <= run(*words)[1] <= (40 if is_kill else 20)
    assert list(tree("out")) == [Path("out/a.mp4")] and len(times("out/a.mp4")) == 60


@pytest.mark.slow
@only_on_linux("It kills a forked process")
def test_a_telecined_film_of_ten_minutes_survives_three_kills(run, weights):
    total = 14_388
    words = (telecined("in.vob", total), "-o", "out.mp4")
    for frames in random.Random(0).sample(range(1000, 4500), 3):
        prelude = stopping(frames, signal.SIGKILL, save_seconds=0.7)
        with Forked("upscale", *words, "--weights", weights, prelude=prelude) as process:
            assert "it is telecined" in process.finish() and process.returncode == -signal.SIGKILL
    assert run(*words)[1] < total - 2000
    starts, frames = played("out.mp4")
    assert np.abs(starts - starts[0] - np.arange(total) / FILM_RATE).max() < 1e-4
    errors = [
        np.square(frame / 1 - own).mean() for frame, own in zip(frames, film(total), strict=True)
    ]
    assert psnr(max(errors)) > 35
    assert beep_times("out.mp4") - starts[0] == pytest.approx(np.arange(600) + 0.5, abs=0.002)
