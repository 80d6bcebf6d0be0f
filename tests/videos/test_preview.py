"""A part of a video, by --start and --duration."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import photo, save_image
from samples import ffmpeg
from videos.films import (
    MARKED,
    MPEG2,
    OWN_TIMES,
    beep_times,
    beeps,
    played,
    recognised,
    source,
    telecined,
)
from videos.test_video import probe

from lmlt_arch.videos import reading


@pytest.fixture(autouse=True)
def needs_ffmpeg(programs, monkeypatch):
    programs("ffmpeg", "ffprobe")
    monkeypatch.setattr(reading, "_SECONDS_BEFORE", 2)  # so that these short files are sought too


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "out"),
    [
        ("-g 25 in.mp4", "a.mp4"),
        ("-g 25 in.mp4", "a.webm"),
        ("-g 25 -c:a ac3 in.mkv", "a.mkv"),
        ("-c:v libx264 -g 100 -output_ts_offset 5000 in.ts", "a.mp4"),
        (f"{MPEG2} {MARKED} in.vob", "a.mkv"),
        ("-c:v mjpeg -q:v 2 -c:a pcm_s16le in.avi", "a.mkv"),
        ("-c:v libvpx-vp9 -c:a libopus in.webm", "a.webm"),
    ],
)
def test_a_part_has_its_frames_and_its_sound_in_step(form, out, upscale):
    ffmpeg(f"{source(250, rate=25)} {beeps(10)} {form}")
    name = form.split()[-1]
    upscale(name, "-o", out, "--start", "0:06.2", "--duration", 2)
    times, frames = played(out)
    numbers, _ = recognised(frames, 250)
    assert numbers[0] == 155 and numbers.tolist() == list(range(155, 205))
    assert times == pytest.approx(np.arange(50) / 25, abs=0.008)
    lead = beep_times(name)[6] - played(name)[0][155]
    assert beep_times(out) - times[0] == pytest.approx([lead, lead + 1], abs=0.003)
    assert float(probe(out, "-show_format")["format"]["duration"]) == pytest.approx(2, abs=0.07)


@pytest.mark.slow
def test_a_part_of_a_telecined_film_has_the_frames_of_the_whole(upscale):
    name = telecined("in.vob", 96)
    upscale(name, "-o", "whole.mkv", "--codec", "ffv1")
    upscale(name, "-o", "part.mkv", "--codec", "ffv1", "--start", 2.7)
    part = played("part.mkv")[1]
    assert len(part) == 31 and np.array_equal(part, played("whole.mkv")[1][-31:])


@pytest.mark.parametrize("out", ["a.mkv", "a.mp4"])
def test_subtitles_and_chapters_are_cut_to_the_part(out, upscale):
    cues = [(0, 1, "before"), (2, 4, "into"), (4, 5, "inside"), (5, 8, "out of"), (8, 9, "after")]
    Path("a.srt").write_text(
        "\n".join(f"{a}\n00:00:0{a},000 --> 00:00:0{b},000\n{text}\n" for a, b, text in cues)
    )
    chapters = [f"[CHAPTER]\nTIMEBASE=1/1\nSTART={a}\nEND={b}\ntitle={t}\n" for a, b, t in cues]
    Path("a.txt").write_text(";FFMETADATA1\n" + "".join(chapters))
    ffmpeg(f"{source(50, rate=5)} -i a.srt -i a.txt -map_chapters 2 -g 1 -c:s srt in.mkv")
    upscale("in.mkv", "-o", out, "--start", 3, "--duration", 3)
    text = re.sub("<.*?>|\r", "", ffmpeg(f"-i {out} -f srt -").decode())
    shown = re.findall(r"0(\d),000 --> 00:00:0(\d),000\n(.*)", text)
    assert shown == [("0", "1", "into"), ("1", "2", "inside"), ("2", "3", "out of")]
    chapters = probe(out, "-show_chapters")["chapters"]
    assert [
        (each["start_time"][0], each["end_time"][0], each["tags"]["title"]) for each in chapters
    ] == shown


def test_a_part_that_starts_within_a_long_frame_shows_it(upscale):
    ffmpeg(f"{source(4)} -vf settb=1/1000,setpts=N*5000 {OWN_TIMES} -bf 0 in.mp4")
    upscale("in.mp4", "-o", "out.mp4", "--start", 7, "--duration", 4)
    times, frames = played("out.mp4")
    assert times.tolist() == [0, 3] and recognised(frames, 4)[0].tolist() == [1, 2]
    assert float(probe("out.mp4", "-show_format")["format"]["duration"]) == 4


@pytest.mark.parametrize(
    "words", ["--start -1", "--start 1:75", "--start 1e3", "--duration 0", "--encoder-option crf"]
)
def test_bad_values_are_refused(words, upscale, capsys):
    with pytest.raises(SystemExit):
        upscale("in.mp4", "-o", "out.mp4", *words.split())
    assert f"argument {words.split()[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    ["--start 1", "--duration 1", "--deinterlace off", "--encoder x", "--encoder-option a=b"],
)
def test_flags_for_video_are_refused_for_an_image(words, upscale):
    text = upscale(save_image(photo(9, 9), "a.png"), "-o", "b.png", *words.split(), status=1)
    assert f"{words.split()[0]} is for videos" in text
