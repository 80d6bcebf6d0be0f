"""Videos that the ffmpeg program made, and outputs as ffprobe and ffmpeg see them."""

import json
import re
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from helpers import gap, only_on_linux, process, tree
from PIL import Image
from samples import ffmpeg, sample

from lmlt_arch.upscaling import videos
from lmlt_arch.videos.colours import ToRgb
from lmlt_arch.videos.properties import coding_of
from lmlt_arch.videos.pyav import EXACT
from lmlt_arch.videos.reading import Video

BARS = "-f lavfi -i smptebars=s=64x48:r=10:d=1"
MOVING = "-f lavfi -i testsrc2=s=64x48:r=30:d=1"
SOUND = "-f lavfi -i sine=d=1"
UNEVEN = "-vf settb=1/30000,setpts=N*N*37+N*400+1500 -fps_mode passthrough -enc_time_base 1/30000"


@pytest.fixture(autouse=True)
def needs_ffmpeg(programs):
    programs("ffmpeg", "ffprobe")


def probe(file, *words):
    command = ["ffprobe", "-v", "error", "-of", "json", *words, Path(file).absolute()]
    return json.loads(subprocess.check_output(command))


def stream_of(file, which="v"):
    return probe(file, "-show_streams", "-select_streams", which)["streams"][0]


def times(file):
    frames = probe(file, "-show_entries", "frame=best_effort_timestamp", "-select_streams", "v")
    tick = Fraction(stream_of(file)["time_base"])
    return [frame["best_effort_timestamp"] * tick for frame in frames["frames"]]


def packets(file, which):
    entries = ["-show_entries", "packet=pts_time,data_hash", "-show_data_hash", "md5"]
    found = probe(file, *entries, "-select_streams", which)["packets"]
    return [(float(packet["pts_time"]), packet["data_hash"]) for packet in found]


def shown(file):
    """Its first frame as a player shows it: upright, in RGB, and at 32x24 or 24x32."""
    exact = "scale=flags=accurate_rnd+full_chroma_int,format=rgb24"
    ffmpeg(f"-i {file} -frames:v 1 -vf {exact} shown.png")
    with Image.open("shown.png") as image:
        size = (32, 24) if image.width > image.height else (24, 32)
        return np.array(image.resize(size, Image.Resampling.BICUBIC), float)


def luma_gap(a, b):
    """Versions of FFmpeg differ on where a chroma sample lies, which shows at an edge."""
    return np.abs((shown(a) - shown(b)) @ [0.299, 0.587, 0.114]).mean()


@pytest.mark.parametrize(("suffix", "subtitles"), [("mp4", "mov_text"), ("mkv", "ass")])
def test_every_frame_keeps_its_time_beside_the_same_sound_and_subtitles(suffix, subtitles, upscale):
    Path("a.srt").write_text("1\n00:00:00,200 --> 00:00:00,700\nHello\n")
    Path("a.txt").write_text(
        ";FFMETADATA1\ntitle=Ours\n[CHAPTER]\nTIMEBASE=1/10\nSTART=0\nEND=5\ntitle=One\n"
    )
    tracks = "-map 0 -map 1 -map 1 -map 2 -map_metadata 3 -metadata:s:a:1 language=fra"
    source = f"in.{suffix}"
    out = f"out.{suffix}"
    ffmpeg(
        f"{MOVING} {SOUND} -i a.srt -i a.txt {tracks} {UNEVEN} -c:a aac -c:s {subtitles} {source}"
    )
    text = upscale(source, "-o", out)
    assert "Wrote 1 of 1 videos" in text and "dropped" not in text
    assert len(set(np.diff(times(source)))) > 10 and times(out) == times(source)
    for which in ("a:0", "a:1", "s"):
        assert packets(out, which) == packets(source, which)
    assert (stream_of(out)["width"], stream_of(out, "a:1")["tags"]["language"]) == (128, "fra")
    about = probe(out, "-show_format", "-show_chapters")
    assert (
        about["format"]["tags"]["title"] == "Ours"
        and about["chapters"][0]["tags"]["title"] == "One"
    )
    upscale(source, "-o", out, "--strip", "--force")
    assert "title" not in probe(out, "-show_format")["format"]["tags"]


@pytest.mark.parametrize(
    ("name", "codecs"),
    [
        ("a.ts", "-c:v libx264 -c:a aac -output_ts_offset 5000"),
        ("a.avi", "-c:v mpeg4 -c:a mp3"),
        ("b.avi", "-c:v libx264 -c:a pcm_s16le"),
        ("c.avi", "-c:v mjpeg -c:a pcm_s16le"),
        ("a.mpg", "-c:v mpeg2video -bf 2 -c:a mp2"),
        ("a:b.webm", "-c:v libvpx-vp9 -c:a libopus"),
        ("a.mov", "-c:v prores -c:a pcm_s16le"),
    ],
)
@pytest.mark.slow
def test_other_files_keep_their_frames_in_step_with_their_sound(name, codecs, upscale):
    ffmpeg(f"{MOVING} {SOUND} {codecs} ./{name}")
    upscale(name, "-o", "out")
    (out,) = tree("out")
    first = probe(name, "-show_entries", "frame=best_effort_timestamp_time", "-select_streams", "v")
    lead = float(first["frames"][0]["best_effort_timestamp_time"]) - packets(name, "a")[0][0]
    result = np.array(times(out), float)
    gaps = np.diff([float(frame["best_effort_timestamp_time"]) for frame in first["frames"][:27]])
    assert len(result) == 30 and np.abs(np.diff(result[:27]) - gaps).max() < 0.002
    assert abs(result[0] - packets(out, "a")[0][0] - lead) < 0.002 and result[0] < 0.2
    assert len(packets(out, "a")) == len(packets(name, "a")) and stream_of(out)["height"] == 96


@pytest.mark.parametrize(
    ("matrix", "range_", "pixels", "tagged"),
    [
        ("bt709", "tv", "yuv420p", True),
        ("bt709", "pc", "yuv420p", True),
        ("smpte170m", "pc", "yuvj420p", True),
        ("bt2020nc", "tv", "yuv420p10le", True),
        ("smpte170m", "tv", "yuv444p", False),
    ],
)
def test_colours_stay_as_a_player_shows_them(matrix, range_, pixels, tagged, upscale):
    coding = (
        f"scale=out_color_matrix={matrix.removesuffix('nc')}:out_range={range_},format={pixels}"
    )
    tags = f"-colorspace {matrix} -color_range {range_} -color_primaries bt470bg" if tagged else ""
    flat = "-f lavfi -i color=0xC83C28:s=64x48:d=0.2,format=rgb24"
    ffmpeg(f"{flat} -vf {coding} {tags} -c:v libx264 -qp 0 in.mp4")
    upscale("in.mp4", "-o", "out.mp4")
    upscale("in.mp4", "-o", "exact.mkv", "--codec", "ffv1")
    out = stream_of("out.mp4")
    assert (out["color_space"], out["color_range"]) == (matrix, range_)
    assert ("10" in out["pix_fmt"]) == ("10" in pixels)
    assert out.get("color_primaries") == ("bt470bg" if tagged else None)
    for file in ("out.mp4", "exact.mkv"):  # the lossless one shows what the network was given
        assert gap(shown(file)[12, 16], np.array([200, 60, 40])) <= 2.5, file


def test_an_untagged_hd_video_is_taken_for_bt709(upscale):
    flat = "-f lavfi -i color=0xC83C28:s=1280x16:d=0.1,format=rgb24"
    ffmpeg(f"{flat} -vf scale=out_color_matrix=bt709,format=yuv420p in.mp4")
    upscale("in.mp4", "-o", "out.mkv", "--codec", "ffv1")
    assert "color_space" not in stream_of("in.mp4")
    assert gap(shown("out.mkv")[12, 16], np.array([200, 60, 40])) <= 2.5


@pytest.mark.parametrize(
    ("degrees", "mirrored"), [(90, 0), (180, 0), (270, 0), (0, 1), (90, 1), (270, 1)]
)
def test_rotation_is_honoured(degrees, mirrored, upscale):
    import av

    ffmpeg(f"{BARS} -vf setsar=4/3 plain.mp4")
    with av.open("plain.mp4") as plain, av.open("in.mp4", "w") as turned:
        stream = turned.add_stream(
            "libx264", 10, width=64, height=48, sample_aspect_ratio=Fraction(4, 3)
        )
        stream.set_display_rotation(degrees, hflip=bool(mirrored))
        for frame in (*plain.decode(video=0), None):
            turned.mux(stream.encode(frame))
    upscale("in.mp4", "-o", "out.mp4")
    assert luma_gap("out.mp4", "in.mp4") < 2
    assert stream_of("out.mp4")["display_aspect_ratio"] == ("9:16" if degrees % 180 else "16:9")


@pytest.mark.parametrize(
    ("words", "codec", "size"),
    [
        ("a.mp4", "h264", (128, 96)),
        ("a.mkv", "h264", (128, 96)),
        ("a.mov --codec hevc", "hevc", (128, 96)),
        ("a.mp4 --codec av1", "av1", (128, 96)),
        ("a.webm", "vp9", (192, 96)),
        ("a.mkv --codec ffv1", "ffv1", (192, 96)),
        ("a.mp4 --height 60", "h264", (120, 60)),
        ("a.mp4 --outscale 1.5", "h264", (96, 72)),
    ],
)
@pytest.mark.slow
def test_the_codec_and_size_are_chosen_and_the_shape_holds(words, codec, size, upscale):
    ffmpeg(f"{BARS} -vf setsar=3/2 in.mp4")
    upscale("in.mp4", "-o", *words.split())
    name = words.split()[0]
    out = stream_of(name)
    assert (out["codec_name"], out["width"], out["height"]) == (codec, *size)
    assert (
        Fraction(out.get("sample_aspect_ratio", "1:1").replace(":", "/")) * size[0] == 2 * size[1]
    )
    assert times(name) == times("in.mp4") and luma_gap(name, "in.mp4") < 2
    assert float(probe(name, "-show_format")["format"]["duration"]) == 1


def test_quality_and_odd_sides(upscale):
    ffmpeg(f"{MOVING} in.mp4")
    for quality in (30, 95):
        text = upscale("in.mp4", "-o", f"{quality}.mp4", "--quality", quality, "--width", 101)
        assert "102x76" in text and stream_of(f"{quality}.mp4")["width"] == 102
    assert Path("30.mp4").stat().st_size < Path("95.mp4").stat().st_size
    errors = [luma_gap(f"{quality}.mp4", "in.mp4") for quality in (30, 95)]
    assert errors[0] > errors[1]


def test_what_cannot_be_done_is_refused_before_any_frame(upscale, monkeypatch):
    monkeypatch.setattr(videos, "start_upscaling", lambda *_, **__: pytest.fail("The network ran."))
    ffmpeg(f"{BARS} -color_trc smpte2084 pq.mp4 -color_trc arib-std-b67 hlg.mp4")
    ffmpeg(f"{BARS} {SOUND} sound.mp4 -vn only_sound.mp4")
    Path("text.mp4").write_text("no video")
    before = tree(".")
    for words, cause in {
        "pq.mp4 -o a.mp4": "HDR (PQ)",
        "hlg.mp4 -o a.mp4": "HDR (HLG)",
        "sound.mp4 -o a.mp4 --start 1.5": "past the end of sound.mp4, which lasts 1 s",
        "sound.mp4 -o a.mp4 --encoder libx256": "Did you mean libx2",
        "sound.mp4 -o a.mp4 --encoder aac": "no video encoder aac",
        "sound.mp4 -o a.webm --encoder libx264": "does not support",
        "sound.mp4 -o a.mp4 --encoder-option presett=slow": "libx264 has no option presett",
        "sound.mp4 -o a.mp4 --encoder-option preset=slowish": "slowish",
        "sound.mp4 -o a.mp4 --encoder-option pix_fmt=rgb24": "takes no pix_fmt rgb24",
        "sound.mp4 -o a.mp4 --encoder-option color_range=pc": "set to fit the pixels",
        "sound.mp4 -o a.mp4 --encoder-option crf=9 --quality 9": "leave out --quality",
        "sound.mp4 -o a.mp4 --encoder mpeg4 --quality 9": "leave out --quality",
        "sound.mp4 -o a.mp4 --codec ffv1": ".mp4 takes h264",
        "sound.mp4 -o a.avi": "a video is written as",
        "sound.mp4 -o a.gif": "a video is written as",
        "sound.mp4 -o sound.mp4": "overwrite",
        "sound.mp4 -o a.mp4 --max-pixels 100": "--max-pixels",
        "only_sound.mp4 -o a.mp4": "no video",
        "text.mp4 -o a.mp4": "Cannot read text.mp4",
    }.items():
        assert cause in upscale(*words.split(), status=1)
    assert tree(".") == before


def test_a_video_is_replaced_only_by_force(upscale):
    ffmpeg(f"{BARS} a.avi a.mp4 b.avi b.mkv")
    upscale("a.avi", "a.mp4", "-o", ".", "--suffix", "_2x")
    assert re.search("To upscale a video such as .*, name it", upscale(".", "-o", "out", status=1))
    assert "b.mkv would be overwritten" in upscale("b.avi", "-o", ".", status=1)
    assert stream_of("b.mkv")["width"] == 64
    upscale("b.avi", "-o", ".", "--force")
    assert stream_of("b.mkv")["width"] == 128


def samples(file):
    return np.frombuffer(ffmpeg(f"-i {file} -vn -ac 1 -ar 48000 -f f32le -"), np.float32)


@pytest.mark.parametrize(
    ("name", "codecs", "out", "converted"),
    [
        ("a.wmv", "-c:a wmav2", "a.mkv", "flac"),
        ("a.wmv", "-c:a wmav2", "a.mp4", "aac"),
        ("a.avi", "-c:a pcm_mulaw -ar 8000", "a.mkv", "flac"),
        ("a.vob", "-c:a pcm_dvd -ar 48000 -ac 2", "a.mkv", "flac"),
        ("a.mp4", "-c:a aac", "a.webm", "opus"),
        ("a.mkv", "-c:a ac3 -ac 6", "a.webm", "opus"),
        ("a.mkv", "-c:a flac", "a.mov", "aac"),
    ],
)
@pytest.mark.slow
def test_sound_that_the_container_cannot_hold_is_converted(name, codecs, out, converted, upscale):
    ffmpeg(f"{MOVING} -f lavfi -i 'aevalsrc=sin(2000*t)*gt(t\\,0.5)/2:d=1' {codecs} {name}")
    assert re.search(f"converted its audio from .* to {converted}", upscale(name, "-o", out))
    assert stream_of(out, "a")["codec_name"] == converted

    def onset(file):
        """When the tone starts, counted from the first frame."""
        entries = ["-show_entries", "frame=best_effort_timestamp_time", "-select_streams", "a"]
        start = float(probe(file, *entries)["frames"][0]["best_effort_timestamp_time"])
        first = float(stream_of(file)["start_time"])
        return start + np.argmax(samples(file) > 0.1) / 48000 - first

    assert onset(out) == pytest.approx(onset(name), abs=0.025)
    assert np.abs(samples(out)).sum() == pytest.approx(np.abs(samples(name)).sum(), rel=0.05)


@pytest.mark.parametrize(
    ("name", "codec", "out"),
    [("a.mp4", "mov_text", "a.mkv"), ("a.mkv", "srt", "a.mp4"), ("a.mkv", "ass", "a.webm")],
)
def test_subtitles_that_the_container_cannot_hold_are_converted(name, codec, out, upscale):
    Path("a.srt").write_text(text := "1\n00:00:00,200 --> 00:00:00,700\nZoë\n", encoding="utf-8")
    ffmpeg(f"{BARS} -i a.srt -c:s {codec} {name}")
    assert "converted its subtitle" in upscale(name, "-o", out)
    assert re.sub("<.*?>", "", ffmpeg(f"-i {out} -f srt -").decode()).strip() == text.strip()


def test_strip_leaves_no_location(upscale):
    drone = sample("drone.mp4")
    upscale(drone, "-o", "kept.mp4")
    assert "dropped 1 subtitle track" in upscale(drone, "-o", "bare.mp4", "--strip")
    assert b"48.85" in Path("kept.mp4").read_bytes()
    assert b"48.85" not in Path("bare.mp4").read_bytes()
    about = probe("bare.mp4", "-show_streams", "-show_format")
    assert len(about["streams"]) == 1 and "location" not in about["format"]["tags"]


def test_a_clean_aperture_is_applied_and_a_lost_projection_is_named(upscale):
    source = sample("clean_aperture.mov")
    upscale(source, "-o", "out.mov")
    assert (stream_of("out.mov")["width"], stream_of("out.mov")["height"]) == (128, 96)
    ffmpeg(f"-i {source} -vf crop=64:48 -qp 0 cropped.mp4")
    assert luma_gap("out.mov", "cropped.mp4") < 2
    assert "dropped its 360° tag" in upscale(sample("vr360.mov"), "-o", "vr.mov")


@pytest.mark.parametrize("siting", ["left", "center"])
@pytest.mark.parametrize("out", ["out.mp4", "out.webm"])
def test_chroma_stays_where_it_was(siting, out, upscale):
    """A smooth blob of colour lies at the middle of the frame, to a tenth of an output pixel."""
    positions = np.arange(32) * 2 + (siting == "center") / 2
    blob = np.tile(128 + 60 * np.exp(-((positions - 31.5) ** 2) / 50), (24, 1))
    planes = (np.full((48, 64), 128), blob.round(), np.full((24, 32), 128))
    Path("a.yuv").write_bytes(b"".join(plane.astype(np.uint8).tobytes() for plane in planes))
    ffmpeg(f"-s 64x48 -i a.yuv -qp 0 -chroma_sample_location {siting} in.mp4")
    upscale("in.mp4", "-o", out, "--quality", 100)
    frame = np.frombuffer(ffmpeg(f"-i {out} -f rawvideo -"), np.uint8)
    row = frame[128 * 96 :][: 64 * 48].reshape(48, 64).mean(0) - 128
    assert stream_of(out)["chroma_location"] == "left"
    assert np.average(np.arange(64) * 2, weights=row.clip(5) - 5) == pytest.approx(63.5, abs=0.1)


def test_a_video_that_is_cut_short_is_written_and_reported(upscale):
    ffmpeg(
        "-f lavfi -i testsrc2=s=64x48:r=10:d=6 -g 1 -movflags +faststart whole.mp4 -g 1 whole.mkv"
    )
    for suffix in ("mp4", "mkv"):
        whole = Path(f"whole.{suffix}").read_bytes()
        Path(f"cut.{suffix}").write_bytes(whole[: len(whole) // 2])
        text = upscale(f"cut.{suffix}", "-o", "out.mp4", "--force", status=1)
        assert re.search(r"is corrupt: .*ends at .* of 6\.0", text) and len(times("out.mp4")) > 10


def test_theoras_empty_packets_do_not_end_it(upscale):
    ffmpeg("-f lavfi -i color=red:s=64x48:r=10:d=2 in.ogv")
    upscale("in.ogv", "-o", "out.mkv")
    assert times("out.mkv") == times("in.ogv")


def test_a_trimmed_video_shows_the_same_frames(upscale):
    ffmpeg("-f lavfi -i testsrc2=s=64x48:r=10:d=3 -f lavfi -i sine=d=3 whole.mp4")
    ffmpeg("-ss 1.25 -i whole.mp4 -c copy in.mp4")  # it keeps the frames before, to be hidden
    upscale("in.mp4", "-o", "out.mp4")
    assert len(times("in.mp4")) < 20 and times("out.mp4") == times("in.mp4")
    played = [packet for packet in packets("in.mp4", "a") if packet[0] > -2 * 1024 / 44100]
    assert packets("out.mp4", "a") == played and len(played) < len(packets("in.mp4", "a"))


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "webm"])
def test_sound_that_was_trimmed_away_does_not_play(suffix, upscale):
    out = f"out.{suffix}"
    upscale(sample("trimmed.mp4"), "-o", out)
    assert len(samples(out)) / 48000 == pytest.approx(2.4, abs=0.03) and times(out)[0] < 0.02


def test_a_clock_that_goes_back_is_never_skipped(upscale):
    source = "-f lavfi -i testsrc2=s=64x48:r=10:d=3 -f lavfi -i sine=d=3 -c:a aac"
    ffmpeg(f"{source} a.ts -c:a aac -output_ts_offset 2.5 overlapping.ts")
    for name, cause in (("a.ts", "clock starts again"), ("overlapping.ts", "out of order")):
        Path("joined.ts").write_bytes(Path("a.ts").read_bytes() + Path(name).read_bytes())
        assert cause in upscale("joined.ts", "-o", "out.mp4", status=1)
        assert Path("out.mp4").exists() == (name != "a.ts")


def test_few_frames_are_held_when_the_encoder_lags(upscale, monkeypatch):
    ffmpeg(f"{MOVING} {SOUND} in.mp4")
    started = []
    encoded = []
    start = videos.start_upscaling
    add = videos.Recorder.add

    def counted(*arguments):
        started.append(len(started) + 1 - len(encoded))
        return start(*arguments)

    def slow(*arguments):
        time.sleep(0.02)
        encoded.append(add(*arguments))

    monkeypatch.setattr(videos, "usable_cores", lambda: 1)
    monkeypatch.setattr(videos, "start_upscaling", counted)
    monkeypatch.setattr(videos.Recorder, "add", slow)
    upscale("in.mp4", "-o", "out.mp4")
    assert len(encoded) == 30 and max(started) <= 4


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv420p10le"])
@pytest.mark.slow
def test_the_number_of_cores_changes_no_frame(pixels, upscale, monkeypatch):
    ffmpeg(f"{MOVING} -pix_fmt {pixels} in.mp4")
    for cores in (1, 12):
        monkeypatch.setattr(videos, "usable_cores", lambda cores=cores: cores)
        upscale("in.mp4", "-o", f"{cores}.mp4", "--encoder-option", "qp=0", "--height", 90)
    assert ffmpeg("-i 1.mp4 -f framemd5 -") == ffmpeg("-i 12.mp4 -f framemd5 -")


@pytest.mark.parametrize(
    ("words", "codec", "pixels"),
    [
        ("a.mov --encoder prores_ks --encoder-option profile=3", "prores", "yuv422p10le"),
        ("a.mp4 --encoder mpeg4 --encoder-option b:v=2M", "mpeg4", "yuv420p"),
        ("a.mkv --encoder libx264rgb", "h264", "gbrp"),
        ("a.mkv --encoder mjpeg --encoder-option b=9M", "mjpeg", "yuvj420p"),
        ("a.mp4 --encoder-option pix_fmt=yuv444p10le", "h264", "yuv444p10le"),
    ],
)
@pytest.mark.slow
def test_any_encoder_keeps_the_colours_and_the_times(words, codec, pixels, upscale):
    ffmpeg(f"-f lavfi -i color=0xC83C28:s=64x48:d=0.4 {UNEVEN} in.mp4")
    upscale("in.mp4", "-o", *words.split())
    out = words.split()[0]
    assert (stream_of(out)["codec_name"], stream_of(out)["pix_fmt"]) == (codec, pixels)
    assert times(out) == pytest.approx(times("in.mp4"), abs=0.001)
    assert gap(shown(out)[12, 16], shown("in.mp4")[12, 16]) <= 2.5


def test_a_stated_rate_that_is_only_the_clocks_does_not_reach_the_encoder(upscale):
    uneven = "select='lt(mod(n*n\\,97)\\,4)' -fps_mode passthrough"
    ffmpeg(f"-f lavfi -i testsrc2=s=64x48:r=1000:d=0.5 -vf {uneven} in.webm")
    upscale("in.webm", "-o", "a.mkv", "--codec", "av1")  # which takes at most 240 a second
    assert times("a.mkv") == times("in.webm") and Video(Path("in.webm")).rate < 100


@pytest.mark.parametrize(
    "pixels", ["yuv420p", "yuvj422p", "yuv420p10le", "gray12le", "bgra", "rgb555le", "gbrp10le"]
)
def test_converting_in_planes_gives_ffmpegs_interleaved_values(pixels):
    ffmpeg(f"{MOVING} -frames 1 -pix_fmt {pixels} -c:v rawvideo in.nut")
    video = Video(Path("in.nut"))
    (frame,) = video.frames()
    converted = ToRgb(video.properties)(frame)
    layout = "rgb48le" if video.properties.deep else "rgb24"
    usual = frame.to_ndarray(
        format=layout, src_color_range=coding_of(frame)[1], interpolation=EXACT
    )
    assert np.array_equal(converted, usual)


def test_a_colour_video_in_a_grey_format_has_its_luma(upscale):
    ffmpeg("-f lavfi -i color=0x00C800:s=64x48:d=0.1 -pix_fmt yuv420p10le in.mp4")
    upscale("in.mp4", "-o", "a.mkv", "--codec", "ffv1", "--encoder-option", "pix_fmt=gray16le")
    assert shown("a.mkv")[12, 16] == pytest.approx(0.587 * 200, abs=2)


def test_an_encoders_options_replace_ours(upscale):
    ffmpeg(f"{MOVING} in.mp4")
    upscale("in.mp4", "-o", "a.mp4", "--encoder-option", "b=50k", "--encoder-option", "preset=slow")
    settings = Path("a.mp4").read_bytes()  # x264 writes them into its stream
    assert b"rc=abr" in settings and b"bitrate=50" in settings and b"rc_lookahead=50" in settings


@only_on_linux("Elsewhere, PyAV may be built without NVENC")
def test_a_gpus_encoder_without_a_gpu_is_refused_with_its_cause(upscale, monkeypatch):
    monkeypatch.setattr(videos, "start_upscaling", lambda *_: pytest.fail("The network ran."))
    ffmpeg(f"{BARS} in.mp4")
    text = upscale("in.mp4", "-o", "a.mp4", "--encoder", "hevc_nvenc", status=1)
    assert re.search("hevc_nvenc cannot be opened: .*(?i:cuda)|no video encoder hevc_nvenc", text)


def test_an_error_in_the_last_frames_is_reported(upscale):
    ffmpeg(f"{MOVING} -bf 0 in.mp4")
    last = probe("in.mp4", "-show_entries", "packet=pos")["packets"][-1]
    content = bytearray(Path("in.mp4").read_bytes())
    content[int(last["pos"])] = 0x7F  # the length of its first unit
    Path("in.mp4").write_bytes(content)
    text = upscale("in.mp4", "-o", "a.mp4", status=1)
    lost = int(re.search(r"(\d+) of its frames could not be decoded", text)[1])
    assert len(times("a.mp4")) == 30 - lost


def test_without_pyav_the_message_names_the_extra(weights):
    ffmpeg(f"{BARS} in.mp4")
    script = "import sys; sys.modules['av'] = None; from lmlt_arch.cli import main; print(main())"
    text = process(
        sys.executable, "-c", script, "upscale", "in.mp4", "-o", "a.mp4", "--weights", weights
    )
    assert "`video` extra" in text and "\n1\n" in text
