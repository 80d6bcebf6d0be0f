from pathlib import Path

import cv2
import numpy as np
import pytest
from basicsr.data.paired_image_dataset import PairedImageDataset
from helpers import pairs, photo, pixels_of, save_image, tree

from lmlt_arch.data import stores
from lmlt_arch.data.bicubic import downscale
from lmlt_arch.data.stores import Database


@pytest.mark.parametrize("folder", ["benchmark/Set5", "benchmark/Set14", "DIV2K_sample"])
def test_inputs_are_the_standard_ones_bit_for_bit(folder, reference, basicsr):
    source = reference / "data" / folder
    standard = list(source.glob("LR_bicubic/X*/*.png"))
    basicsr("prepare", source / "HR", "--out", "out", "--scale", *{f.stem[-1] for f in standard})
    assert standard
    for file in standard:
        ours = cv2.imread(str("out" / file.relative_to(source)))
        assert np.array_equal(ours, cv2.imread(str(file))), file


def test_lmdb_holds_aligned_sub_images_that_stock_basicsr_reads(workspace, basicsr):
    large = photo(500, 1000)
    save_image(np.zeros((24, 24, 3), np.uint8), "in/0 flat.first.png")
    save_image(large, "in/large.png")
    save_image(photo(50, 61), "in/写真.bmp")
    save_image(photo(50, 61, seed=1), "in/照片.JPG")
    basicsr("prepare", "in", "--out", ".", "--lmdb")
    for scale in (2, 3, 4):
        patches = {
            "scale": scale,
            "phase": "train",
            "gt_size": 24,
            "use_hflip": True,
            "use_rot": True,
        }
        stock = PairedImageDataset(pairs(workspace, scale=scale, lmdb=True) | patches)
        assert [tuple(stock[i]["gt"].shape) for i in range(len(stock))] == [(3, 24, 24)] * (3 + 8)
        for environment in stock.file_client.client._client.values():
            environment.close()
    truths, inputs = Database(Path("HR.lmdb")), Database(Path("LR_bicubic_X3.lmdb"))
    assert np.array_equal(truths.read("large_s002").pixels, large[:480, 240:720])
    assert np.array_equal(truths.read("large_s008").pixels, large[12:492, 516:996])
    assert np.array_equal(inputs.read("large_s008").pixels, downscale(large, 3)[4:164, 172:332])


def test_the_lmdb_map_grows(workspace):
    store, blob = stores.LmdbStore(workspace / "big.lmdb"), bytes(9_000_000)
    for index in range(4):
        store.add([stores.Entry(str(index), blob, (1, 1, 3))])
    assert store.environment.stat()["entries"] == 4
    store.close()


def test_unreadable_files_are_named_and_the_rest_are_prepared(basicsr):
    good = save_image(photo(40, 40), "in/good.png")
    Path("in/cut.png").write_bytes(good.read_bytes()[:500])
    Path("in/Thumbs.db").write_bytes(b"\0")
    Path("in/._good.png").write_bytes(b"\0")
    save_image(photo(2, 40), "in/thin.png")
    text = basicsr.refuses("prepare", "in", "--out", "out")
    assert "cut.png" in text and "thin.png" in text and "Thumbs" not in text and "._" not in text
    assert {path.name for path in tree("out")} == {f"good{s}.png" for s in ("", "x2", "x3", "x4")}


def test_depth_transparency_and_clashing_names_are_reported(basicsr):
    pixels = photo(24, 24)
    save_image(np.dstack([pixels, np.zeros((24, 24), np.uint8)]), "in/a.png")
    save_image(pixels, "in/more/a.bmp")
    cv2.imwrite("in/deep.png", pixels[..., ::-1].astype(np.uint16) * 257)
    text = basicsr("prepare", "in", "--out", "out", "--scale", 2)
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

        patch.setattr(stores.LmdbStore if flags else stores.FolderStore, "add", interrupt)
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
