import hashlib
import random
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest
from forked import Forked
from helpers import BASICSR, PUBLISHED, checkpoint, photo, pixels_of, save_image, tree
from PIL import Image
from PIL.ExifTags import Base

import lmlt_arch
from lmlt_arch.common import transfer
from lmlt_arch.common.files import PARTIAL_PREFIX, file_lock
from lmlt_arch.data.download import DATA
from lmlt_arch.data.second_source import SECOND_SOURCES, pixel_checksum
from lmlt_arch.weights.names import WEIGHTS

PIECE = 1 << 16


class Unreliable(SimpleHTTPRequestHandler):
    """Serves ranges. Each request takes the next of the server's `faults`: a status, or bytes."""

    def do_GET(self):
        file = Path(self.translate_path(self.path))
        server = self.server
        start = int(self.headers.get("Range", "0").strip("bytes=-")) * server.takes_ranges
        server.starts.append(start)
        fault = server.faults.pop(0) if server.faults else {}
        if "status" in fault or not file.exists():
            return self.send_error(fault.get("status", 404))
        if "page" in fault:
            self.send_response(200)
            self.send_header("Content-Type", fault["page"])
            self.end_headers()
            return self.wfile.write(b"Please log in.")
        content = file.read_bytes()[start:]
        if not content:
            return self.send_error(416)
        self.send_response(206 if start else 200)
        length = fault.get("length", len(content))
        if start and "bare" not in fault:
            size = start + len(content)
            self.send_header("Content-Range", f"bytes {start}-{start + (length or 1) - 1}/{size}")
        if length:
            self.send_header("Content-Length", str(length))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content[: fault.get("after", length)])

    def end_headers(self):
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        super().end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(workspace, monkeypatch):
    handler = partial(Unreliable, directory=workspace / "mirror")
    monkeypatch.setattr(transfer, "RETRY", transfer.RETRY.new(total=1, backoff_factor=0))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.faults = []
        server.starts = []
        server.takes_ranges = True
        server.retry_after = None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("LMLT_ARCH_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.fixture
def mirror(workspace, server):
    (workspace / "mirror").mkdir()
    return workspace / "mirror"


@pytest.fixture
def flickr(mirror, monkeypatch):
    """The files that `download Flickr2K` should leave. Its archive holds inputs as well."""
    for name in ("HR/1.png", "HR/2.png", "LR_bicubic/1.png"):
        file = Path(f"content/Flickr2K/Flickr2K_{name}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(random.Random(name).randbytes(5 * PIECE))
    archive = Path(shutil.make_archive(mirror / "Flickr2K", "tar", "content"))
    checksum = f"md5:{hashlib.md5(archive.read_bytes()).hexdigest()}"
    monkeypatch.setitem(DATA, "Flickr2K", replace(DATA["Flickr2K"], checksum=checksum))
    wanted = tree("content/Flickr2K/Flickr2K_HR")
    return {"datasets" / file.relative_to("content"): data for file, data in wanted.items()}


def downloaded():
    return {file: data for file, data in tree("datasets").items() if "md5-" not in file.name}


def publish(name, published_weights, mirror):
    served = mirror / WEIGHTS[name].url.rpartition("/")[2]
    return shutil.copyfile(published_weights / f"{name}.pth", served)


@pytest.mark.parametrize("name", PUBLISHED)
def test_real_weights_pass_their_checksums_and_are_fetched_once(
    name, published_weights, mirror, basicsr
):
    served = publish(name, published_weights, mirror)
    basicsr("download", name)
    assert Path(f"experiments/pretrained_models/{name}.pth").read_bytes() == served.read_bytes()
    served.unlink()
    basicsr("download", name)


def test_a_published_name_is_cached(mirror, monkeypatch):
    source = WEIGHTS["LMLT_Tiny_x4"]
    served = checkpoint(lmlt_arch.LMLT(8, 1), mirror / source.url.rpartition("/")[2])
    digest = hashlib.sha256(served.read_bytes()).hexdigest()
    monkeypatch.setitem(WEIGHTS, "LMLT_Tiny_x4", replace(source, checksum=f"sha256:{digest}"))
    assert lmlt_arch.load("LMLT_Tiny_x4").scale == 4
    served.unlink()
    assert lmlt_arch.load("LMLT_Tiny_x4").scale == 4


def test_a_failed_download_leaves_nothing(mirror, basicsr):
    assert "404" in basicsr.refuses("download", "LMLT_Tiny_x2")
    (mirror / "LMLT_tiny_x2.pth").write_bytes(b"something else")
    assert "checksum" in basicsr.refuses("download", "LMLT_Tiny_x2")
    assert not tree("experiments")
    assert "Did you mean DIV2K?" in basicsr.refuses("download", "DIV2")
    assert "request" in basicsr.refuses("download", "Manga109")


@pytest.mark.parametrize(
    ("name", "member", "place"),
    [
        ("DIV2K", "DIV2K_train_HR/0001.png", "DIV2K/DIV2K_train_HR/0001.png"),
        ("benchmark", "benchmark/Set5/HR/a.png", "benchmark/Set5/HR/a.png"),
    ],
)
def test_archives_unpack_beside_what_is_there(name, member, place, mirror, basicsr, monkeypatch):
    Path("content", member).parent.mkdir(parents=True)
    Path("content", member).write_text("pixels")
    stem, kind = DATA[name].url.rpartition("/")[2].split(".")
    archive = Path(shutil.make_archive(mirror / stem, kind, "content"))
    assert f"{stem}.{kind} does not match its checksum" in basicsr.refuses("download", name)

    algorithm = DATA[name].checksum.partition(":")[0]
    digest = hashlib.new(algorithm, archive.read_bytes()).hexdigest()
    monkeypatch.setitem(DATA, name, replace(DATA[name], checksum=f"{algorithm}:{digest}"))
    own = Path("datasets/benchmark/Manga109/own.png")
    own.parent.mkdir(parents=True)
    own.write_text("mine")
    Path("datasets", PARTIAL_PREFIX + "0" * 32).mkdir()
    basicsr("download", name)
    assert not Path("datasets", PARTIAL_PREFIX + "0" * 32).exists()
    assert Path("datasets", place).read_text() == "pixels" and own.read_text() == "mine"
    archive.unlink()
    basicsr("download", name)


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_transfer_that_keeps_breaking_is_finished(takes_ranges, flickr, server, basicsr):
    server.takes_ranges = takes_ranges
    server.faults = [
        {"status": 503},
        *({"after": n * PIECE} for n in (1, 2, 3, 4)),
        {"status": 429},
    ]
    basicsr("download", "Flickr2K")
    assert downloaded() == flickr and list(Path("datasets").iterdir()) == [
        Path("datasets/Flickr2K")
    ]
    assert server.starts == [n * PIECE * takes_ranges for n in (0, 0, 1, 3, 6, 10, 10)]


@pytest.mark.parametrize("spoiled", [False, True])
def test_the_next_run_goes_on_where_one_gave_up(spoiled, flickr, server, basicsr):
    server.faults = [{"after": 8 * PIECE}, *[{"status": 500}] * 2]
    assert "go on from 0.5 MB" in basicsr.refuses("download", "Flickr2K")
    (part,) = tree("datasets")
    if spoiled:
        part.write_bytes(bytes(8 * PIECE))
    server.starts.clear()
    whole = Path("mirror/Flickr2K.tar").stat().st_size
    basicsr("download", "Flickr2K")
    assert downloaded() == flickr and server.starts == [8 * PIECE, *([whole, 0] if spoiled else [])]


@pytest.mark.parametrize(
    "fault",
    [
        {"page": "text/html"},
        {"page": "text/plain"},
        {"length": PIECE},
        {"length": PIECE, "bare": True},
        {"length": None, "after": PIECE, "bare": True},
    ],
)
@pytest.mark.parametrize("takes_ranges", [True, False])
def test_an_error_page_or_a_short_reply_loses_no_byte(fault, takes_ranges, flickr, server, basicsr):
    server.takes_ranges = takes_ranges
    server.faults = [{"after": 8 * PIECE}, fault, *[{"status": 500}] * 2]
    assert "go on from 0." in basicsr.refuses("download", "Flickr2K")
    (part,) = tree("datasets").values()
    assert len(part) >= 8 * PIECE and Path("mirror/Flickr2K.tar").read_bytes().startswith(part)
    basicsr("download", "Flickr2K")
    assert downloaded() == flickr


def test_a_busy_server_gets_the_pause_that_it_asks_for(flickr, server, basicsr, monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    server.faults = [{"status": 429}]
    server.retry_after = "7200"
    basicsr("download", "Flickr2K")
    assert pauses == [600]
    shutil.rmtree("datasets")
    pauses.clear()
    server.faults = [{"status": 503}]
    server.retry_after = "42"
    basicsr("download", "Flickr2K")
    assert pauses == [42] and downloaded() == flickr


@pytest.mark.slow
def test_a_kill_while_unpacking_leaves_nothing_after_the_next_run(flickr, server, basicsr):
    prelude = f"""
import os, tarfile
from lmlt_arch.data.download import DATA, Archive
DATA["Flickr2K"] = {DATA["Flickr2K"]!r}
tarfile.copyfileobj = lambda *_: os._exit(9)
"""
    with Forked("download", "Flickr2K", prelude=prelude) as run:
        run.finish()
        assert run.returncode == 9
    basicsr("download", "Flickr2K")
    assert downloaded() == flickr and len(server.starts) == 1


def test_a_missing_file_is_not_asked_for_again(mirror, server, basicsr):
    assert "404" in basicsr.refuses("download", "DIV2K") and len(server.starts) == 1


def test_free_space_is_checked_before_a_byte_is_kept(flickr, basicsr, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=20 * PIECE))
    assert "Flickr2K.tar needs 2 MB" in basicsr.refuses("download", "Flickr2K")
    assert not tree("datasets")


def test_what_was_deleted_is_fetched_again_and_what_was_edited_stays(flickr, server, basicsr):
    deleted, edited = flickr
    basicsr("download", "Flickr2K")
    deleted.unlink()
    edited.write_bytes(b"mine")
    for _ in range(2):
        basicsr("download", "Flickr2K")
    assert downloaded() == flickr | {edited: b"mine"} and len(server.starts) == 2

    next(deleted.parent.glob(".md5-*")).write_text("")  # as earlier releases left it
    basicsr("download", "Flickr2K")
    deleted.unlink()
    edited.unlink()
    basicsr("download", "Flickr2K")
    assert downloaded() == flickr and len(server.starts) == 3


@pytest.mark.slow
def test_processes_that_want_the_same_weights_fetch_them_once(published_weights, mirror, server):
    served = publish("LMLT_Tiny_x4", published_weights, mirror)
    runs = [subprocess.Popen([*BASICSR, "download", "LMLT_Tiny_x4"]) for _ in range(4)]
    assert [run.wait(120) for run in runs] == [0] * 4
    assert list(tree("experiments").values()) == [served.read_bytes()]
    assert len(server.starts) == 1


def test_processes_that_want_the_same_data_fetch_it_once(flickr, server):
    prelude = f"""
from lmlt_arch.data.download import DATA, Archive
DATA["Flickr2K"] = {DATA["Flickr2K"]!r}
from lmlt_arch.common import download
lock = download.file_lock
download.file_lock = lambda *a, **k: print("waiting", flush=True) or lock(*a, **k)
"""
    with ExitStack() as stack:
        with file_lock(
            Path("datasets/.download-Flickr2K.tar.lock")
        ):  # until each has found no data
            runs = [
                stack.enter_context(Forked("download", "Flickr2K", prelude=prelude))
                for _ in range(3)
            ]
            for run in runs:
                run.read_until("waiting")
        for run in runs:
            text = run.finish()
            assert run.returncode == 0, text
    assert downloaded() == flickr and len(server.starts) == 1


@pytest.mark.parametrize("name", ["LMLT_Tiny_x4", "LMLT_Tiny_photo_x4"])
def test_weights_that_another_process_has_just_stored_are_accepted(
    name, published_weights, mirror, basicsr, monkeypatch
):
    publish("LMLT_Tiny_x4", published_weights, mirror)
    basicsr("download", name)
    path = Path(f"experiments/pretrained_models/{name}.pth")
    content = path.read_bytes()
    aside = path.rename("aside.pth")
    exists = Path.exists

    def arrives_after_the_first_look(file, **keywords):
        found = exists(file, **keywords)
        if file.name == path.name and exists(aside):
            aside.rename(path)
        return found

    monkeypatch.setattr(Path, "exists", arrives_after_the_first_look)
    basicsr("download", name)
    assert not exists(aside) and path.read_bytes() == content


def serve_ground_truth(folder, name, mirror):
    """As the second source has it, with the hidden files that macOS adds."""
    copy = shutil.copytree(folder, f"content/{name}/{name}_HR")
    Path(copy, "._hidden.png").write_bytes(b"no image")
    return shutil.make_archive(mirror / f"{name}_HR", "gztar", f"content/{name}")


def test_the_second_source_gives_the_standard_sets(benchmarks, mirror, server, basicsr):
    for name in SECOND_SOURCES:
        serve_ground_truth(benchmarks / name / "HR", name, mirror)
    text = basicsr("download", "benchmark")
    assert "404" in text and "B100 and Urban100 were not downloaded" in text
    standard = [file.relative_to(benchmarks) for file in benchmarks.rglob("*.png")]
    assert len(standard) == len(list(Path("datasets").rglob("*.png"))) == 4 * 19
    for file in standard:
        ours = cv2.imread(str("datasets/benchmark" / file))
        assert np.array_equal(ours, cv2.imread(str(benchmarks / file))), file


@pytest.fixture
def small_second_source(monkeypatch):
    """Makes one small photo the standard image of both sets, and returns its file."""
    file = save_image(photo(150, 201), "standard/a.png")
    checksum = pixel_checksum({"a.png": file.read_bytes()})
    for name, source in SECOND_SOURCES.items():
        monkeypatch.setitem(SECOND_SOURCES, name, replace(source, checksum=checksum))
    return file


@pytest.mark.parametrize("change", ["one value", "crop", "name", "one more"])
def test_another_version_of_a_set_is_refused(change, small_second_source, mirror, basicsr):
    serve_ground_truth("standard", "Set5", mirror)
    pixels = pixels_of(small_second_source).copy()
    if change == "one value":
        pixels[-1, -1, 0] ^= 1
    save_image(pixels[:, :200] if change == "crop" else pixels, "other/a.png")
    if change == "name":
        Path("other/a.png").rename("other/b.png")
    if change == "one more":
        save_image(pixels, "other/b.png")
    serve_ground_truth("other", "Set14", mirror)
    assert "Set14_HR.tar.gz does not match its checksum" in basicsr.refuses("download", "Set5")
    assert [path.name for path in Path("datasets/benchmark").iterdir()] == ["Set5"]


def test_the_second_source_resumes_and_leaves_room_for_the_first(
    small_second_source, mirror, server, basicsr, monkeypatch
):
    pixels = pixels_of(small_second_source)
    turned = Image.Exif()
    turned[Base.Orientation] = 6
    save_image(pixels, "encoded/a.png", compress_level=0, exif=turned)
    for name in SECOND_SOURCES:
        serve_ground_truth("encoded", name, mirror)
    assert "404" in basicsr.refuses("download", "Urban100") and not tree("datasets")

    server.faults = [{"status": 404}, {"length": 1000}]
    basicsr("download", "benchmark")
    assert 1000 in server.starts
    assert np.array_equal(pixels_of("datasets/benchmark/Set5/HR/a.png"), pixels)
    assert pixels_of("datasets/benchmark/Set5/LR_bicubic/X4/ax4.png").shape == (37, 50, 3)

    for name in ("Set5", "B100"):
        save_image(pixels, f"first/benchmark/{name}/HR/a.png")
    archive = Path(shutil.make_archive(mirror / "benchmark", "tar", "first"))
    checksum = f"md5:{hashlib.md5(archive.read_bytes()).hexdigest()}"
    monkeypatch.setitem(DATA, "benchmark", replace(DATA["benchmark"], checksum=checksum))
    assert "not downloaded" not in basicsr("download", "benchmark")
    assert len(list(Path("datasets").rglob("HR/*.png"))) == 3
