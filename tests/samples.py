"""Small files of kinds that people bring, and that are easily misread. `sample` makes one."""

import io
import shlex
import struct
import subprocess
import zlib
from pathlib import Path

import av
import cv2
import imagecodecs
import numpy as np
import pillow_heif
import skimage.data
import tifffile
from helpers import need_imagecodecs_2026, photo
from PIL import Image, ImageDraw
from PIL.ExifTags import IFD, Base

from lmlt_arch.data.bicubic import downscale

RED = (200, 40, 40)
WHITE = 65_535
_MAKERS = {}


def sample(name):
    """Writes the file of that name into samples/, and returns its path."""
    path = Path("samples", name)
    path.parent.mkdir(exist_ok=True)
    _MAKERS[name](path)
    return path


def _makes(*names):
    def register(maker):
        _MAKERS.update(dict.fromkeys(names, maker))
        return maker

    return register


def ffmpeg(words):
    command = ["ffmpeg", "-v", "error", "-y", *shlex.split(words)]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL)
    return done.stdout


def with_png_chunk(png, kind, data):
    """Returns the bytes of a PNG file with one more chunk, right after its header."""
    body = kind.encode() + data
    chunk = struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))
    return png[:33] + chunk + png[33:]


# Flat images of 16x16 or 48x32.


@_makes("white_is_zero_16.tif")
def _white_is_zero(path):
    tifffile.imwrite(path, np.zeros((16, 16), np.uint16), photometric="miniswhite")


@_makes("fourth_band_16.tif")
def _red_with_a_band_that_is_not_alpha(path):
    pixels = np.full((16, 16, 4), (WHITE, 0, 0, 0), np.uint16)
    tifffile.imwrite(path, pixels, photometric="rgb", extrasamples=["unspecified"])


@_makes("grey_12.tif")
def _mid_grey_in_12_bits(path):
    need_imagecodecs_2026()
    tifffile.imwrite(path, np.full((16, 16), 2048, np.uint16), bitspersample=12)


@_makes("planar_lzw_16.tif")
def _green_in_planes(path):
    planes = np.zeros((3, 16, 16), np.uint16)
    planes[1] = WHITE
    tifffile.imwrite(path, planes, photometric="rgb", planarconfig="separate", compression="lzw")


@_makes("grey_colour_key_16.png")
def _transparent_left_and_grey_right(path):
    pixels = np.full((16, 16), 32_768, np.uint16)
    pixels[:, :8] = WHITE
    png = bytes(imagecodecs.png_encode(pixels))
    path.write_bytes(with_png_chunk(png, "tRNS", struct.pack(">H", WHITE)))


@_makes("phone.heic", "web.avif", "saved.jfif")
def _dated_red(path):
    image = Image.new("RGB", (48, 32), RED)
    exif = Image.Exif()
    exif[Base.DateTime] = "2020:01:02 03:04:05"
    if path.suffix == ".heic":
        lossless = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}
        pillow_heif.from_pillow(image).save(path, exif=exif.tobytes(), **lossless)
    elif path.suffix == ".avif":
        path.write_bytes(imagecodecs.avif_encode(np.asarray(image), 100))
    else:
        image.save(path, "JPEG", exif=exif, dpi=(300, 300), quality=100)


@_makes("three_frames.gif")
def _red_green_and_blue(path):
    first, *others = (Image.new("RGB", (16, 16), name) for name in ("red", "lime", "blue"))
    first.save(path, save_all=True, append_images=others, duration=[100, 200, 300], loop=0)


@_makes("stack_of_5.tif")
def _five_slices(path):
    stack = np.ones((5, 16, 16), np.uint16) * np.arange(0, 50_000, 10_000, np.uint16)[:, None, None]
    scale = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
    tifffile.imwrite(path, stack, photometric="minisblack", **scale)


# Measured data.


def _dim_stack():
    """Three slices with a noisy background of 200, and 16 spots of 1,500 above it in each."""
    stack = np.random.default_rng(0).poisson(200, (3, 64, 64)).astype(np.uint16)
    stack[:, 8::16, 8::16] += 1500
    return stack


@_makes("dim_stack.tif")
def _dim_stack_from_imagej(path):
    tifffile.imwrite(path, _dim_stack(), imagej=True, metadata={"axes": "TYX"})


@_makes("dim_grey_16.mkv")
def _dim_stack_as_ffv1(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", 5, width=64, height=64, pix_fmt="gray16le")
        for page in _dim_stack():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(page, format="gray16le")))
        container.mux(stream.encode())


@_makes("four_channels.tif")
def _four_planes_of_which_the_last_is_zero(path):
    planes = np.random.default_rng(0).poisson(500, (4, 32, 32)).astype(np.uint16)
    planes[1] += 1500
    planes[3] = 0
    planes[3, 15, 15] = 900
    tifffile.imwrite(path, planes, photometric="rgb", planarconfig="separate")


@_makes("twelve_in_16.tif")
def _twelve_bits_up_to_4080(path):
    tifffile.imwrite(path, skimage.data.camera()[96:224, 200:328].astype(np.uint16) * 16)


# Images with something to keep or to drop.


@_makes("black_on_white.png")
def _grey_text_in_rgb(path):
    image = Image.new("RGB", (96, 96), "white")
    ImageDraw.Draw(image).multiline_text((4, 4), "Black\ntext on\nwhite", "black", font_size=22)
    image.save(path)


@_makes("lossless.webp")
def _lossless_webp(path):
    Image.fromarray(photo(32, 48)).save(path, lossless=True)


_RIGHTS_XMP = b"""\
<x:xmpmeta xmlns:x='adobe:ns:meta/'>
<rdf:RDF xmlns:rdf='http://www.w3.org/1999/02/22-rdf-syntax-ns#'>
 <rdf:Description rdf:about='' xmlns:GPano='http://ns.google.com/photos/1.0/panorama/'>
  <GPano:ProjectionType>equirectangular</GPano:ProjectionType>
 </rdf:Description>
 <rdf:Description rdf:about='' xmlns:dc='http://purl.org/dc/elements/1.1/'>
  <dc:rights><rdf:Alt><rdf:li xml:lang='x-default'>Public domain</rdf:li></rdf:Alt></dc:rights>
 </rdf:Description>
</rdf:RDF>
</x:xmpmeta>"""


@_makes("rights.jpg")
def _panorama_with_rights_in_xmp_and_iptc(path):
    iptc = b"\x1c\x02\x74" + struct.pack(">H", 13) + b"Public domain"
    resource = b"Photoshop 3.0\0" + b"8BIM" + struct.pack(">HHI", 1028, 0, len(iptc)) + iptc
    app13 = b"\xff\xed" + struct.pack(">H", len(resource) + 2) + resource
    Image.fromarray(photo(32, 48)).save(path, xmp=_RIGHTS_XMP, extra=app13)


@_makes("makernote_preview.jpg")
def _crop_whose_maker_note_holds_the_whole_image(path):
    whole = Image.fromarray(photo(48, 64))
    preview = io.BytesIO()
    whole.save(preview, "JPEG")
    exif = Image.Exif()
    exif[IFD.Exif] = {Base.MakerNote: preview.getvalue(), Base.BodySerialNumber: "SERIAL123"}
    whole.crop((8, 8, 40, 32)).save(path, exif=exif)


# Pairs from two cameras, at x2.


def _scene():
    return skimage.data.astronaut()


@_makes("zoom_pair_hr.jpg")
def _middle_of_the_scene(path):
    Image.fromarray(_scene()[128:384, 128:384]).save(path, quality=95)


@_makes("zoom_pair_lr.jpg")
def _whole_scene_at_the_same_size(path):
    Image.fromarray(downscale(_scene(), 2)).save(path, quality=95)


@_makes("lens_pair_hr.jpg")
def _scene_without_distortion(path):
    Image.fromarray(skimage.data.immunohistochemistry()).save(path, quality=95)


@_makes("lens_pair_lr.jpg")
def _scene_with_barrel_distortion(path):
    """Its corners are moved by 3% of their distance from the middle."""
    scene = skimage.data.immunohistochemistry()
    middle = (len(scene) - 1) / 2
    y, x = np.indices(scene.shape[:2], np.float32) - middle
    stretch = 1 + 0.03 * (x**2 + y**2) / (2 * middle**2)
    maps = (middle + x * stretch, middle + y * stretch)
    bent = cv2.remap(scene, *maps, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT)
    Image.fromarray(downscale(bent, 2)).save(path, quality=95)


@_makes("saturated_12_hr.png", "saturated_12_lr.png")
def _twelve_bits_that_reach_4095(path):
    """The second camera is moved a little, and its image is brighter."""
    scene = skimage.data.camera()[..., None].astype(np.uint16)
    pixels = scene * 20
    if path.stem.endswith("lr"):
        pixels = downscale(np.roll(scene * 21, (3, 1), (0, 1)), 2)
    cv2.imwrite(str(path), pixels.clip(0, 4095))


# Videos, which need the ffmpeg program.


def _moving(seconds, rate=5):
    return f"-f lavfi -i testsrc2=s=96x64:r={rate}:d={seconds}"


def _subtitles(path, cues):
    """Returns ffmpeg's input for cues of a start, an end and a text."""
    file = path.with_suffix(".srt")
    entries = [
        f"{number}\n00:00:{start:02},000 --> 00:00:{end:02},000\n{text}\n"
        for number, (start, end, text) in enumerate(cues, 1)
    ]
    file.write_text("\n".join(entries))
    return f"-i {file.as_posix()}"


@_makes("stereo_pcm.avi")
def _stereo_whose_layout_is_not_named(path):
    tones = "-f lavfi -i aevalsrc=sin(2000*t)/4|sin(3000*t)/8:d=1:s=8000"
    ffmpeg(f"{_moving(1)} {tones} -c:v mjpeg -c:a pcm_s16le {path.as_posix()}")


@_makes("overlapping_cues.mkv")
def _a_long_cue_under_short_ones(path):
    starts = {"one": 2, "two": 4, "three": 6, "four": 11, "five": 17}
    cues = [(1, 9, "Harbour office")]
    cues += [(start, start + 2, text) for text, start in starts.items()]
    ffmpeg(f"{_moving(20, rate=2)} {_subtitles(path, cues)} -c:s ass {path.as_posix()}")


@_makes("chapter_titles.mkv")
def _private_titles_of_a_chapter_and_a_track(path):
    chapters = path.with_suffix(".txt")
    chapters.write_text(";FFMETADATA1\n[CHAPTER]\nTIMEBASE=1/5\nSTART=0\nEND=1\ntitle=At home\n")
    titles = f"-i {chapters.as_posix()} -map_chapters 1 -metadata:s:v 'title=Phone 123456'"
    ffmpeg(f"{_moving(0.2, rate=25)} {titles} {path.as_posix()}")


@_makes("drone.mp4")
def _a_location_in_the_tags_and_the_subtitles(path):
    subtitles = _subtitles(path, [(0, 1, "GPS (2.2944, 48.8583)")])
    location = "-metadata location=+48.8583+002.2944/"
    ffmpeg(f"{_moving(1)} {subtitles} -c:s mov_text {location} {path.as_posix()}")


@_makes("trimmed.mp4")
def _cut_to_2_4_seconds_without_encoding_again(path):
    whole = path.with_stem("whole").as_posix()
    ffmpeg(f"{_moving(3, rate=25)} -f lavfi -i sine=d=3:r=48000 {whole}")
    ffmpeg(f"-ss 0.6 -i {whole} -c copy {path.as_posix()}")


def _box(kind, content):
    return struct.pack(">I", len(content) + 8) + kind + content


def _mov_with_box(path, box):
    """Adds a box to the description of the video, which ffmpeg has no option for."""
    ffmpeg(f"{_moving(0.2, rate=25)} {path.as_posix()}")
    content = bytearray(path.read_bytes())
    start = content.rindex(b"moov")
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        start = content.index(kind, start) - 4
        (size,) = struct.unpack_from(">I", content, start)
        struct.pack_into(">I", content, start, size + len(box))
    place = content.index(b"avcC", start) - 4
    path.write_bytes(content[:place] + box + content[place:])


@_makes("clean_aperture.mov")
def _stored_as_96x64_and_shown_as_64x48(path):
    _mov_with_box(path, _box(b"clap", struct.pack(">8I", 64, 1, 48, 1, 0, 1, 0, 1)))


@_makes("vr360.mov")
def _marked_as_equirectangular(path):
    projection = _box(b"proj", _box(b"prhd", bytes(16)) + _box(b"equi", bytes(20)))
    _mov_with_box(path, _box(b"sv3d", _box(b"svhd", bytes(5)) + projection))


@_makes("dvd_subtitle.vob")
def _a_subtitle_of_40x8_at_28_50(path):
    """FFmpeg cannot draw text into a DVD's subtitles, but it converts a Blu-ray's."""

    def segment(seconds, kind, content):
        return b"PG" + struct.pack(">IIBH", int(seconds * 90_000), 0, kind, len(content)) + content

    def composition(seconds, number, objects):
        head = struct.pack(">HHBHBBBB", 96, 64, 0x10, number, 0x80, 0, 0, len(objects))
        return segment(seconds, 0x16, head + b"".join(objects))

    rows = b"\x00\xa8\x01\x00\x00" * 8  # a run of 40 pixels in colour 1, and the end of the row
    bitmap = struct.pack(">HH", 40, 8) + rows
    segments = [
        composition(0.2, 0, [struct.pack(">HBBHH", 0, 0, 0, 28, 50)]),
        segment(0.2, 0x14, bytes([0, 0, 1, 235, 128, 128, 255])),  # colour 1 is white
        segment(0.2, 0x15, b"\0\0\0\xc0" + len(bitmap).to_bytes(3, "big") + bitmap),
        segment(0.2, 0x80, b""),
        composition(2.5, 1, []),
        segment(2.5, 0x80, b""),
    ]
    blu_ray = path.with_suffix(".sup")
    blu_ray.write_bytes(b"".join(segments))
    inputs = f"{_moving(3, rate=25)} -fix_sub_duration -i {blu_ray.as_posix()}"
    ffmpeg(f"{inputs} -map 0 -map 1 -c:v mpeg2video -c:s dvdsub -f vob {path.as_posix()}")
