import itertools
import random
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from basicsr.data.paired_image_dataset import PairedImageDataset
from helpers import only_on_linux, pairs, photo, pixels_of, save_image, tree

from lmlt_arch.common.files import PARTIAL_PREFIX, Names, staging
from lmlt_arch.data import readers, writers
from lmlt_arch.data.bicubic import downscale
from lmlt_arch.data.layout import gt_subfolder, lq_subfolder
from lmlt_arch.data.prepare import prepare
from lmlt_arch.data.readers import LmdbReader


@pytest.mark.parametrize("folder", ["Set5", "Set14"])
def test_inputs_are_the_standard_ones_bit_for_bit(folder, benchmarks, basicsr):
    source = benchmarks / folder
    standard = list(source.glob("LR_bicubic/X*/*.png"))
    basicsr("prepare", source / "HR", "--out", "out", "--scale", *{f.stem[-1] for f in standard})
    assert standard
    for file in standard:
        ours = cv2.imread(str("out" / file.relative_to(source)))
        assert np.array_equal(ours, cv2.imread(str(file))), file


def test_upstream_basicsr_trains_on_the_folders_at_every_scale(workspace, basicsr):
    save_image(photo(50, 61), "in/a.png")
    assert "Cropped to a multiple of 12: in/a.png" in basicsr("prepare", "in", "--out", ".")
    for scale in (2, 3, 4):
        patches = {"scale": scale, "phase": "train", "gt_size": 24, "use_hflip": 0, "use_rot": 0}
        upstream = PairedImageDataset(pairs(workspace, scale=scale) | patches)
        assert upstream[0]["gt"].shape == (3, 24, 24)
    assert "kept whole" in basicsr("prepare", "in", "--out", "benchmark/Manga109")
    assert cv2.imread("benchmark/Manga109/HR/a.png").shape == (50, 61, 3)


@pytest.mark.parametrize(("form", "entries"), [("--lmdb", 4), ("--tiles", 3 + 8)])
def test_lmdb_holds_aligned_images_that_upstream_basicsr_reads(form, entries, workspace, basicsr):
    large = photo(500, 1000)
    save_image(np.zeros((24, 24, 3), np.uint8), "in/0 flat.first.png")
    save_image(large, "in/large.png")
    save_image(photo(50, 61), "in/写真.bmp")
    save_image(photo(50, 61, seed=1), "in/照片.JPG")
    basicsr("prepare", "in", "--out", ".", form)
    for scale in (2, 3, 4):
        patches = {
            "scale": scale,
            "phase": "train",
            "gt_size": 24,
            "use_hflip": True,
            "use_rot": True,
        }
        upstream = PairedImageDataset(pairs(workspace, scale=scale, lmdb=True) | patches)
        assert [tuple(upstream[i]["gt"].shape) for i in range(len(upstream))] == [
            (3, 24, 24)
        ] * entries
        upstream.opt["phase"] = "val"
        keys = [path["gt_path"] for path in upstream.paths]
        first = upstream[keys.index("large" if form == "--lmdb" else "large_s001")]["gt"]
        assert np.array_equal(
            (first[:, :99, :99] * 255).round(), large[:99, :99].transpose(2, 0, 1)
        )
        for environment in upstream.file_client.client._client.values():
            environment.close()
    gt_reader = LmdbReader(Path("HR.lmdb"))
    inputs = LmdbReader(Path("LR_bicubic_X3.lmdb"))
    if form == "--lmdb":
        assert np.array_equal(gt_reader.read("large").pixels, large[:492, :996])
        assert np.array_equal(inputs.read("large").pixels, downscale(large, 3)[:164, :332])
        return
    assert np.array_equal(gt_reader.read("large_s002").pixels, large[:480, 240:720])
    assert np.array_equal(gt_reader.read("large_s008").pixels, large[12:492, 516:996])
    assert np.array_equal(inputs.read("large_s008").pixels, downscale(large, 3)[4:164, 172:332])


def test_the_lmdb_map_grows(workspace):
    store = writers.LmdbWriter(workspace / "big.lmdb")
    blob = bytes(9_000_000)
    for index in range(4):
        store.add([writers.Entry(str(index), blob, (1, 1, 3))])
    assert store.environment.stat()["entries"] == 4
    store.close()


def test_unreadable_files_are_named_and_the_rest_are_prepared(basicsr):
    good = save_image(photo(40, 40), "in/good.png")
    Path("in/cut.png").write_bytes(good.read_bytes()[:500])
    Path("in/Thumbs.db").write_bytes(b"\0")
    Path("in/._good.png").write_bytes(b"\0")
    save_image(photo(2, 40), "in/thin.png")
    text = basicsr.refuses("prepare", "in", "--out", "out")
    assert "cut.png" in text and "thin.png" in text and "._" not in text
    assert "Skipped 1 file" in text and "Thumbs.db" in text
    assert {path.name for path in tree("out")} == {f"good{s}.png" for s in ("", "x2", "x3", "x4")}


def test_depth_transparency_and_clashing_names_are_reported(basicsr):
    pixels = photo(24, 24)
    save_image(np.dstack([pixels, np.zeros((24, 24), np.uint8)]), "in/a.png")
    save_image(pixels, "in/more/a.bmp")
    cv2.imwrite("in/deep.png", pixels[..., ::-1].astype(np.uint16) * 257)
    text = basicsr("prepare", "in", "--out", "out", "--scale", 2, "--no-keep-depth")
    assert "16 to 8 bits" in text and "over white" in text and "as a_2" in text
    assert pixels_of("out/HR/a.png").min() == 255
    assert all(np.array_equal(pixels_of(f"out/HR/{n}.png"), pixels) for n in ("a_2", "deep"))


@pytest.mark.parametrize("flags", [[], ["--lmdb"]])
def test_an_earlier_result_survives_a_rerun_and_an_interruption(flags, data, basicsr, monkeypatch):
    command = ("prepare", data / "photos", "--out", "out", *flags)
    basicsr(*command)
    before = tree("out")
    assert "--force" in basicsr.refuses(*command)
    with monkeypatch.context() as patch:

        def interrupt(*_):
            raise KeyboardInterrupt

        patch.setattr(writers.LmdbWriter if flags else writers.FolderWriter, "add", interrupt)
        assert basicsr.run(*command, "--force").status == 130
    assert tree("out") == before
    basicsr(*command, "--force")
    assert tree("out").keys() == before.keys()


def test_sources_are_never_replaced(basicsr):
    save_image(photo(30, 30), "set/HR/a.bmp")
    before = tree("set/HR")
    basicsr("prepare", "set/HR", "--out", "set", "--scale", 2)
    assert Path("set/LR_bicubic/X2/ax2.png").exists()
    for source in ("set", "set/HR/a.bmp"):
        assert "replaced" in basicsr.refuses("prepare", source, "--out", "set", "--force")
    assert tree("set/HR") == before


def contents(folder):
    return {path.relative_to(folder): content for path, content in tree(folder).items()}


def entries(path):
    reader = readers.open_reader(path)
    return {key: reader.read(key).pixels.tobytes() for key in reader.keys()}  # noqa: SIM118


@pytest.mark.parametrize("lmdb", [False, True])
def test_a_new_ground_truth_brings_new_inputs_at_every_scale(lmdb, basicsr):
    command = ("prepare", "in", *["--lmdb"] * lmdb, "--out")
    save_image(photo(502, 742, seed=0 if lmdb else 1), "in/a.png")
    basicsr(*command, "set", "--scale", 2)
    save_image(photo(502, 742), "in/a.png")
    assert "Made again" in basicsr(*command, "set", "--scale", 4, "--force")
    basicsr(*command, "fresh", "--scale", 2, 4)
    for part in (gt_subfolder(lmdb), lq_subfolder(2, lmdb), lq_subfolder(4, lmdb)):
        assert entries(Path("set", part)) == entries(Path("fresh", part))
    shutil.rmtree(Path("set", gt_subfolder(lmdb)))
    assert lq_subfolder(2, lmdb) in basicsr.refuses(*command, "set", "--scale", 3)


def test_an_interruption_at_any_rename_leaves_one_whole_set(basicsr, monkeypatch):
    save_image(photo(24, 24), "in/old.png")
    basicsr("prepare", "in", "--out", "set", "--scale", 2, 3)
    Path("in/old.png").rename("in/new.png")
    before = tree("set")
    rename = Path.rename
    for fatal in range(6):
        calls = itertools.count()

        def watched(source, target, fatal=fatal, calls=calls):
            seen = {path.name[:3] for path in tree("set") if PARTIAL_PREFIX not in str(path)}
            assert len(seen) <= 1  # what a kill would leave at this moment
            if next(calls) == fatal:
                raise KeyboardInterrupt
            return rename(source, target)

        monkeypatch.setattr(Path, "rename", watched)
        assert basicsr.run("prepare", "in", "--out", "set", "--scale", 2, "--force").status == 130
        assert tree("set") == before


def test_a_set_that_appears_meanwhile_is_not_mixed_in(data, basicsr, monkeypatch):
    add = writers.FolderWriter.add

    def add_beside_another(store, new):
        Path("set/LR_bicubic/X3").mkdir(parents=True, exist_ok=True)
        add(store, new)

    monkeypatch.setattr(writers.FolderWriter, "add", add_beside_another)
    assert "meanwhile" in basicsr.refuses("prepare", data / "photos", "--out", "set", "--scale", 2)
    assert not Path("set/HR").exists()


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_of_two_commands_into_one_place_the_later_one_fails(flags, data, basicsr, monkeypatch):
    add = writers.FolderWriter.add

    def add_beside_another(store, new):
        monkeypatch.setattr(writers.FolderWriter, "add", add)
        prepare([save_image(photo(24, 24), "other.png")], Path("set"), [2], False, force=True)
        add(store, new)

    command = ("prepare", data / "photos", "--out", "set", "--scale", 2, *flags)
    if flags:
        basicsr(*command)
    monkeypatch.setattr(writers.FolderWriter, "add", add_beside_another)
    assert "meanwhile" in basicsr.refuses(*command)
    assert sorted(path.name for path in tree("set")) == ["other.png", "otherx2.png"]


KILLED = """
import os, signal
from lmlt_arch.cli import main
from lmlt_arch.data.writers import FolderWriter
add, calls = FolderWriter.add, iter(range(99))
FolderWriter.add = lambda *a: add(*a) if next(calls) < 14 else os.kill(os.getpid(), signal.SIGKILL)
main()
"""


@pytest.mark.parametrize("out", ["in", "in/set"])
@only_on_linux("It kills a process by a signal")
def test_what_a_kill_leaves_is_cleared_and_never_read(out, data, basicsr):
    shutil.copytree(data / "photos", "in")
    assert subprocess.call([sys.executable, "-c", KILLED, "prepare", "in", "--out", out]) == -9
    assert len(list(Path(out).glob(f"{PARTIAL_PREFIX}*/**/*.png"))) == 14
    with staging(Path(out)) as live:
        assert "Wrote 8 images" in basicsr("prepare", "in", "--out", out, "--no-crop")
        assert {path.stem for path in Path(out).glob(".*")} == {live.name}
    assert not list(Path(out).glob(".*"))
    assert contents(Path(out, "HR")) == contents(data / "HR")


def test_hidden_folders_and_reduced_inputs_are_not_read_and_links_are(basicsr):
    hidden = [".ipynb_checkpoints/a-checkpoint", "z/.thumbnails/large/b", "set/LR_bicubic/X2/cx2"]
    for name in (*(f"in/{name}" for name in (*hidden, "z/own")), "far/linked", "beside/stray"):
        save_image(photo(12, 12), f"{name}.png")
    links = {"more": "../far", "alias": "z", "z/up": "..", "top": "..", "self": "self"}
    for name, target in (links | {"gone": "/absent", "more/back": "../in"}).items():
        Path("in", name).symlink_to(target)
    text = basicsr("prepare", "in", "--out", "out", "--scale", 2)
    assert sorted(path.name for path in Path("out/HR").iterdir()) == ["linked.png", "own.png"]
    for name in ("z/up", "top", "self", "gone", "more/back"):
        assert f"Skipped in/{name}: the link loops" in text
    assert "in/alias: it is the same folder as in/z" in text and "in/set/LR_bicubic: it" in text

    assert "loops" in basicsr.refuses("prepare", "in/self", "--out", "other")
    Path("in/z/self.png").symlink_to("self.png")
    assert "self.png" in basicsr.refuses("prepare", "in/z", "--out", "other")
    assert "Wrote 1 images" in basicsr("prepare", "in/.ipynb_checkpoints", "--out", "named")


def test_ground_truth_images_in_place_that_share_a_name_are_refused(basicsr):
    for seed, name in enumerate(("set/HR/a/x.png", "set/HR/x.png")):
        save_image(photo(12, 12, seed=seed), name)
    assert "same name" in basicsr.refuses("prepare", "set/HR", "--out", "set")
    assert not Path("set/LR_bicubic").exists()


def test_each_name_is_the_first_that_is_free():
    chance = random.Random(0)
    names = Names()
    taken = set()
    for _ in range(500):
        wanted = chance.choice(["a", "A", "a_2", "a_3", "A_2_2", "a_40", "b"])
        tries = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(2)))
        expected = next(name for name in tries if name.lower() not in taken)
        taken.add(expected.lower())
        assert names.claim(wanted) == expected


def test_naming_takes_a_fixed_number_of_tries_however_many_share_a_stem():
    class Counted(str):
        spellings = 0

        def __format__(self, style):
            Counted.spellings += 1
            return str(self)

    names = Names()
    assert [names.claim(Counted("frame")) for _ in range(10_000)][-1] == "frame_10000"
    assert Counted.spellings == 9_999
