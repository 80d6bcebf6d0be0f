"""Sound and subtitles that a container accepts at first, and then refuses or spoils."""

import re
from pathlib import Path

import av
import numpy as np
import pytest
from samples import ffmpeg, sample
from videos.test_video import BARS, packets, probe, stream_of

from lmlt_arch.upscaling import videos


@pytest.fixture(autouse=True)
def needs_ffmpeg(programs):
    programs("ffmpeg", "ffprobe")


def sound(file, layout="5.1"):
    """All its sound at 48 kHz, as (channels, samples). A packet that cannot be decoded raises."""
    with av.open(str(file)) as container:
        parts = []
        for frame in container.decode(audio=0):
            resampler = av.AudioResampler("fltp", layout, 48_000)
            parts += resampler.resample(frame) + resampler.resample(None)
    return np.concatenate([part.to_ndarray() for part in parts], axis=1)


def tones(layout, channels, seconds=1):
    waves = "|".join(f"sin({300 + 100 * index}*t)/4" for index in range(channels))
    return f"-f lavfi -i aevalsrc={waves}:c={layout}:d={seconds}:s=48000"


@pytest.mark.parametrize("out", ["a.mp4", "a.mov", "a.mkv", "a.webm"])
def test_stereo_pcm_without_a_layout_fits_every_container(out, upscale):
    source = sample("stereo_pcm.avi")
    upscale(source, "-o", out)
    energy = np.square(sound(out, "stereo")).sum(1)
    assert energy == pytest.approx(np.square(sound(source, "stereo")).sum(1), rel=0.1)


@pytest.mark.parametrize(("layout", "channels"), [("2.1", 3), ("quad", 4), ("5.1(side)", 6)])
@pytest.mark.parametrize("out", ["a.webm", "a.mov"])
def test_each_channel_of_converted_sound_keeps_its_speaker(layout, channels, out, upscale):
    ffmpeg(f"{BARS} {tones(layout, channels)} -c:a flac in.mkv")
    assert "converted its audio" in upscale("in.mkv", "-o", out)
    before, after = (np.abs(np.fft.rfft(sound(file)[:, 8000:40000])) for file in ("in.mkv", out))
    is_used = before.max(1) > 100
    assert is_used.sum() == channels and np.array_equal(after.max(1) > 100, is_used)
    assert np.array_equal(after.argmax(1)[is_used], before.argmax(1)[is_used])


@pytest.mark.parametrize(
    ("codec", "out", "is_copied"),
    [("ac3", "a.webm", False), ("ac3", "a.mkv", True), ("aac", "a.mp4", False)],
)
def test_sound_whose_layout_changes_plays_to_its_end(codec, out, is_copied, upscale):
    ffmpeg(f"{tones('stereo', 2, 8)} -c:a {codec} -f mpegts stereo.ts")
    ffmpeg(f"{tones('5.1', 6)} -c:a {codec} -output_ts_offset 8.1 -f mpegts surround.ts")
    Path("both.ts").write_bytes(Path("stereo.ts").read_bytes() + Path("surround.ts").read_bytes())
    ffmpeg("-f lavfi -i smptebars=s=32x24:r=1:d=9 -i both.ts -c:a copy in.ts")
    assert ("converted" not in upscale("in.ts", "-o", out)) == is_copied
    result = sound(out)
    assert result.shape[1] / 48_000 == pytest.approx(9, abs=0.15)
    assert (result[:, 48_000:96_000].std(1) > 0.1).tolist() == [True] * 2 + [False] * 4
    assert (result[:, -40_000:-8000].std(1) > 0.1).all()


def test_sound_that_cannot_be_written_is_refused_before_any_frame(upscale, monkeypatch):
    monkeypatch.setattr(videos, "start_upscaling", lambda *_: pytest.fail("The network ran."))
    ffmpeg(f"{BARS} -t 1 -f s16le -ac 11 -i /dev/zero -c:a copy in.mkv")
    assert "neither copied nor converted" in upscale("in.mkv", "-o", "a.webm", status=1)


@pytest.mark.parametrize("out", ["a.mp4", "a.webm"])
def test_overlapping_cues_show_at_their_own_times(out, upscale):
    upscale(sample("overlapping_cues.mkv"), "-o", out)
    seconds = {}
    for cue in re.sub("<.*?>|{.*?}|\r", "", ffmpeg(f"-i {out} -f srt -").decode()).split("\n\n"):
        if cue.strip():
            _, span, *lines = cue.strip().split("\n")
            start, end = map(int, re.findall(r"00:00:(\d\d),000", span))
            for line in lines:
                seconds.setdefault(line, []).extend(range(start, end))
    starts = {"one": 2, "two": 4, "three": 6, "four": 11, "five": 17}
    expected = {text: [start, start + 1] for text, start in starts.items()}
    assert seconds == expected | {"Harbour office": list(range(1, 9))}


@pytest.mark.parametrize("out", ["a.mkv", "a.mp4"])
def test_dvd_subtitles_keep_their_place_on_the_image(out, upscale):
    upscale(sample("dvd_subtitle.vob"), "-o", out)
    shown = "[0:v]drawbox=c=blue:t=fill[v];[0:s]scale=192:128[s];[v][s]overlay=format=rgb"
    raw = ffmpeg(f"-i {out} -filter_complex {shown} -ss 1 -frames 1 -pix_fmt rgb24 -f rawvideo -")
    frame = np.frombuffer(raw, np.uint8).reshape(128, 192, 3).astype(int)
    rows, columns = np.nonzero(np.abs(frame - frame[0, 0]).max(2) > 100)
    box = (columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1)
    assert box == pytest.approx((56, 100, 80, 16), abs=2)
    assert (stream_of(out, "s")["width"], stream_of(out, "s")["height"]) == (96, 64)


@pytest.mark.parametrize("out", ["a.mkv", "a.mp4"])
def test_strip_drops_the_titles_of_chapters_and_tracks(out, upscale):
    source = sample("chapter_titles.mkv")
    for flags, is_kept in (([], True), (["--strip", "--force"], False)):
        upscale(source, "-o", out, *flags)
        for title in (b"At home", b"Phone 123456"):
            assert (title in Path(out).read_bytes()) == is_kept
        assert len(probe(out, "-show_chapters")["chapters"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("start", [40, 140])
def test_a_dvds_late_subtitles_are_kept_or_else_named_with_a_remedy(start, upscale):
    late = f"-itsoffset {start} -i {sample('dvd_subtitle.vob').as_posix()}"
    bars = f"-f lavfi -i testsrc2=s=96x64:r=25:d={start + 20}"
    ffmpeg(f"{bars} {late} -map 0 -map 1:s -c:v mpeg2video -q:v 1 -g 1 -c:s copy -f vob in.vob")
    part = ("-o", "out.mkv", "--force", "--start", start - 1, "--duration", 3)
    remedy = re.search("dropped 1 of its tracks.*`ffmpeg (.*)`", upscale("in.vob", *part))
    assert bool(remedy) == (start > 120)
    if remedy:
        ffmpeg(remedy[1].replace("IN", "in.vob").replace("OUT", "in"))
        assert "dropped" not in upscale("in.mkv", *part)
    assert packets("out.mkv", "s")[0][0] == pytest.approx(1.2, abs=0.25)


def test_a_dvds_sound_loses_no_packet_to_ffmpegs_wrong_guesses(upscale):
    ffmpeg("-f lavfi -i smptebars=s=32x24:r=1:d=90 -f lavfi -i sine=d=90:r=48000 -c:a ac3 in.vob")
    with av.open("in.vob") as source:
        stated = [packet.pts for packet in source.demux(audio=0) if packet.size]
    assert min(np.diff(stated)) <= 0
    upscale("in.vob", "-o", "a.mp4")
    starts = [start for start, _ in packets("a.mp4", "a")]
    assert len(starts) == len(stated) and np.diff(starts) == pytest.approx(0.032, abs=1e-4)
