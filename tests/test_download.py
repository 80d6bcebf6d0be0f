import hashlib
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import checkpoint, tree

import lmlt_arch
from lmlt_arch.data.sources import DATA, WEIGHTS


@pytest.fixture
def mirror(workspace, monkeypatch):
    folder = workspace / "mirror"
    folder.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("LMLT_ARCH_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def publish(name, reference, mirror):
    served = mirror / WEIGHTS[name].url.rpartition("/")[2]
    return shutil.copyfile(reference / "weights" / f"{name}.pth", served)


@pytest.mark.parametrize(
    "name", ["LMLT_Tiny_x2", "LMLT_Tiny_x3", "LMLT_Tiny_x4", "ESCANet_Base_x3"]
)
def test_real_weights_pass_their_checksums_and_are_fetched_once(name, reference, mirror, basicsr):
    served = publish(name, reference, mirror)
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
    assert "checksum" in basicsr.refuses("download", name)

    algorithm = DATA[name].checksum.partition(":")[0]
    digest = hashlib.new(algorithm, archive.read_bytes()).hexdigest()
    monkeypatch.setitem(DATA, name, replace(DATA[name], checksum=f"{algorithm}:{digest}"))
    own = Path("datasets/benchmark/Manga109/own.png")
    own.parent.mkdir(parents=True)
    own.write_text("mine")
    Path("datasets/.partial-killed").mkdir()
    basicsr("download", name)
    assert not Path("datasets/.partial-killed").exists()
    assert Path("datasets", place).read_text() == "pixels" and own.read_text() == "mine"
    archive.unlink()
    basicsr("download", name)
