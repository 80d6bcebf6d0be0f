"""What is found in discs and tapes, and whether their frames come out whole and on time."""

import random
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw
from samples import ffmpeg
from videos.films import (
    FILM_RATE,
    MARKED,
    MPEG2,
    OWN_TIMES,
    SOFT,
    beep_times,
    played,
    recognised,
    source,
    telecined,
)
from videos.test_video import shown, stream_of

from lmlt_arch.videos.interlacing import plan_deinterlacing
from lmlt_arch.videos.reading import Video
from lmlt_arch.videos.times import with_mended_frames

EXACTLY = ("-o", "out.mkv", "--codec", "ffv1")


@pytest.fixture(autouse=True)
def needs_ffmpeg(programs):
    programs("ffmpeg", "ffprobe")


def found_in(name):
    video = Video(Path(name))
    plan, _ = plan_deinterlacing(video, "auto")
    video.close()
    return plan.method, plan.order


def assert_is_the_film(count, rate, decibels=38):
    times, frames = played("out.mkv")
    numbers, scores = recognised(frames, count)
    assert numbers.tolist() == list(range(count)) and scores.min() > decibels
    assert np.abs(times - times[0] - numbers / rate).max() < 0.0015


@pytest.mark.parametrize(
    "form",
    [
        f"-vf telecine {MPEG2} {MARKED} in.mpg",
        "-vf telecine=first_field=bottom -crf 12 in.mp4",
        "-vf format=yuv422p10le,telecine -c:v ffv1 in.mkv",
        "-vf format=yuyv422,telecine -c:v rawvideo in.avi",
        "-vf format=bgr24,telecine -c:v rawvideo in.avi",
        f"-vf {SOFT} {OWN_TIMES} -crf 12 in.mkv",
    ],
)
def test_telecine_gives_every_frame_of_the_film_once(form, upscale):
    ffmpeg(f"{source(48)} {form}")
    text = upscale(form.split()[-1], *EXACTLY)
    assert "it is telecined" in text and ("rounded to 8 bits" in text) == ("10le" in form)
    assert_is_the_film(48, FILM_RATE)


def test_soft_telecine_is_only_retimed(upscale):
    ffmpeg(f"-f lavfi -i testsrc2=s=64x48:r=24:d=3 -vf {SOFT} {OWN_TIMES} in.mkv")
    upscale("in.mkv", *EXACTLY)
    upscale("in.mkv", "-o", "off.mkv", "--codec", "ffv1", "--deinterlace", "off")
    assert np.array_equal(played("out.mkv")[1], played("off.mkv")[1])
    assert np.ptp(np.diff(played("out.mkv")[0])) < 0.002 < np.ptp(np.diff(played("off.mkv")[0]))


@pytest.mark.parametrize("soft_frames", [40, 41, 42, 43])
@pytest.mark.slow
def test_a_disc_that_mixes_soft_and_hard_telecine_keeps_time(soft_frames, upscale):
    fields = (5 * soft_frames + 1) // 2
    parts = f"split[a][b];[a]trim=end_frame={soft_frames},{SOFT}[soft];"
    parts += f"[b]trim=start_frame={soft_frames},telecine,settb=1/90000,"
    parts += f"setpts=({fields}+2*N)*1501.5[hard];[soft][hard]interleave,settb=1/90000"
    ffmpeg(f"{source(100)} -filter_complex {parts} {OWN_TIMES} -crf 12 in.mkv")
    assert "it is telecined" in upscale("in.mkv", *EXACTLY)
    times, frames = played("out.mkv")
    numbers, scores = recognised(frames, 100)
    assert len(set(numbers)) >= 99 and len(numbers) <= 101 and scores.min() > 38
    assert np.abs(times * FILM_RATE - numbers).max() < 1.1


@pytest.mark.parametrize("last_lost", [33, 75])
@pytest.mark.slow
def test_lost_frames_do_not_put_a_film_out_of_step(last_lost, upscale):
    kept = f"select='not(between(n\\,30\\,{last_lost}))'"
    ffmpeg(f'{source(120)} -vf "telecine,{kept}" {OWN_TIMES} -crf 12 in.mkv')
    upscale("in.mkv", *EXACTLY, "--deinterlace", "telecine")
    times, frames = played("out.mkv")
    numbers, _ = recognised(frames, 120)
    assert np.abs(times * FILM_RATE - numbers)[-40:].max() < 0.05 and numbers[-1] == 119


def test_the_sound_of_a_telecined_film_stays_in_step(upscale):
    upscale(telecined("in.vob", 96), "-o", "out.mp4")
    after_the_first_frame = beep_times("out.mp4") - played("out.mp4")[0][0]
    assert after_the_first_frame == pytest.approx([0.5, 1.5, 2.5, 3.5], abs=0.002)
    assert stream_of("out.mp4")["r_frame_rate"] == "24000/1001"


@pytest.mark.parametrize(
    ("form", "order"),
    [
        (f"-vf interlace=tff:0 {MPEG2} {MARKED} in.ts", "top"),
        (f"-vf interlace=bff:0,setfield=tff {MPEG2} {MARKED} in.ts", "bottom"),  # wrongly marked
        ("-vf interlace=bff:0,setfield=prog -pix_fmt yuv422p -c:v huffyuv in.avi", "bottom"),
    ],
)
def test_each_field_of_interlaced_video_becomes_a_frame(form, order, upscale):
    ffmpeg(f"{source(60, rate=50)} {form}")
    assert f"it is interlaced, {order} field first" in upscale(form.split()[-1], *EXACTLY)
    assert_is_the_film(60, 50, decibels=34)


def test_the_flag_overrules_the_content(upscale):
    ffmpeg(f"{source(60, rate=50)} -vf interlace=tff:0 {MPEG2} {MARKED} in.ts")
    upscale("in.ts", *EXACTLY, "--deinterlace", "frames")
    numbers, scores = recognised(played("out.mkv")[1], 60)
    assert numbers.tolist() == list(range(0, 60, 2)) and scores.min() > 34
    assert "interlace" not in upscale("in.ts", *EXACTLY, "--deinterlace", "off", "--force")
    assert np.abs(played("out.mkv")[1] / 1 - played("in.ts")[1]).mean() < 1


def test_shifted_fields_are_matched(upscale):
    ffmpeg(f"{source(50, rate=25)} -vf phase=t {MPEG2} {MARKED} in.mpg")
    assert "shifted fields" in upscale("in.mpg", *EXACTLY)
    numbers, scores = recognised(played("out.mkv")[1], 50)
    assert len(numbers) == 50 and set(np.diff(numbers[1:])) == {1} and scores[1:].min() > 38


def test_progressive_frames_that_are_only_marked_stay_as_they_are(upscale):
    ffmpeg(f"{source(50, rate=25)} {MPEG2} {MARKED} in.mpg")
    assert "marked as interlaced, but shows no combing" in upscale("in.mpg", *EXACTLY)
    upscale("in.mpg", "-o", "off.mkv", "--codec", "ffv1", "--deinterlace", "off")
    assert np.array_equal(played("out.mkv")[1], played("off.mkv")[1])
    assert_is_the_film(50, 25)


def test_one_marked_frame_changes_nothing(upscale):
    ffmpeg(f"{source(72, rate=25)} {MPEG2} -bf 0 -flags +ildct in.m2v")
    pieces = Path("in.m2v").read_bytes().split(b"\0\0\1\xb5")
    pictures = [index for index, piece in enumerate(pieces) if piece[0] >> 4 == 8]
    for index in pictures[:67] + pictures[68:]:  # sets progressive_frame
        pieces[index] = pieces[index][:4] + bytes([pieces[index][4] | 0x80]) + pieces[index][5:]
    Path("in.m2v").write_bytes(b"\0\0\1\xb5".join(pieces))
    ffmpeg("-fflags +genpts -i in.m2v -c copy in.mpg")
    assert [frame.interlaced_frame for frame in Video(Path("in.mpg")).frames()].index(True) == 67
    upscale("in.mpg", *EXACTLY)
    assert_is_the_film(72, 25)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("testsrc2=s=320x240:r=25:d=2", "off"),  # idet alone takes it for interlaced
        ("testsrc2=s=128x96:r=30:d=2", "off"),
        ("testsrc2=s=320x240:r=24:d=2 -vf fps=30", "off"),
        ("testsrc2=s=96x64:r=25:d=2 -fps_mode passthrough -enc_time_base 1/60", "off"),
        ("life=s=96x64:r=30:mold=9:seed=1 -t 2 -pix_fmt yuv420p", "off"),
        ("testsrc2=s=320x240:r=50:d=2 -vf interlace", "fields"),
        ("testsrc2=s=160x120:r=12:d=4 -vf fps=24000/1001,telecine", "telecine"),  # a cartoon
        ("testsrc2=s=160x120:r=24:d=2 -vf telecine,noise=alls=12:allf=t", "telecine"),  # a tape
    ],
)
def test_hard_cases_are_told_apart(words, expected):
    ffmpeg(f"-f lavfi -i {words} -preset ultrafast -crf 18 in.mp4")
    assert found_in("in.mp4")[0] == expected


def test_text_that_scrolls_is_progressive():
    page = Image.new("L", (320, 480))
    lines = "\n".join(f"Second assistant editor {number}" for number in range(40))
    ImageDraw.Draw(page).multiline_text((4, 0), lines, 255, font_size=14)
    page.save("page.png")
    ffmpeg("-loop 1 -i page.png -vf crop=320:240:0:2*n -t 2 -pix_fmt yuv420p -qp 0 in.mp4")
    assert found_in("in.mp4")[0] == "off"


@pytest.mark.slow
def test_the_whole_length_is_sampled():
    """Titles stand for three minutes, and only then does anything move."""
    titles = "tpad=start_mode=clone:start_duration=180"
    ffmpeg(f"{source(2000, rate=50)} -vf interlace=bff:0,{titles} -c:v mpeg2video -q:v 2 in.ts")
    assert found_in("in.ts") == ("fields", "bff")


def test_a_size_that_changes_midway_is_deinterlaced_too(upscale):
    interlaced = f"{MPEG2} {MARKED} -bf 0"
    ffmpeg(f"{source(40, rate=50)} -vf interlace {interlaced} a.ts")
    ffmpeg(
        f"{source(40, rate=50)} -vf scale=128:96,interlace {interlaced} -output_ts_offset 0.8 b.ts"
    )
    Path("in.ts").write_bytes(Path("a.ts").read_bytes() + Path("b.ts").read_bytes())
    upscale("in.ts", *EXACTLY)
    numbers, scores = recognised(played("out.mkv")[1], 40)
    assert numbers[-40:].tolist() == list(range(40)) and scores.min() > 30


@pytest.mark.slow
def test_any_size_and_pixel_format_is_deinterlaced_or_left_alone(upscale):
    chance = random.Random(0)
    formats = ["yuv420p", "yuvj422p", "yuv411p", "yuv410p", "uyvy422", "nv12", "yuva420p"]
    formats += ["yuv420p10le", "gray", "gray16le", "rgb24", "rgba", "pal8", "gbrp16le"]
    for case, pixels in enumerate(formats * 2):
        size = f"{chance.randint(16, 99)}x{chance.randint(16, 99)}"
        method = ("auto", "fields", "frames", "telecine", "match")[case % 5]
        colour = "color=0xC83C28:s=64x64:r=30000/1001,format=rgb24,"
        colour += f"scale=s={size}:sws_dither=none,format={pixels}"
        ffmpeg(f"-f lavfi -i {colour} -frames 20 -c:v rawvideo -f nut in.avi")
        upscale("in.avi", *EXACTLY, "--force", "--deinterlace", method)
        upscale("in.avi", "-o", "off.mkv", "--codec", "ffv1", "--force", "--deinterlace", "off")
        assert len(played("out.mkv")[0]) == {"fields": 40, "telecine": 16}.get(method, 20)
        assert np.abs(shown("out.mkv") - shown("off.mkv")).mean() <= 1, (pixels, method)


def test_wrong_times_in_a_program_stream_are_mended():
    step = 3003
    real_gaps = 9 * np.isin(np.arange(200), (1, 2, 120, 198))
    stated = np.cumsum(1 + real_gaps) * step
    frames = [av.VideoFrame(16, 16) for _ in stated]
    for index, (frame, start) in enumerate(zip(frames, stated, strict=True)):
        frame.pts = start - 2 * step * (40 <= index < 52)
        frame.duration = step
    assert [frame.pts for frame in with_mended_frames(frames)] == stated.tolist()
