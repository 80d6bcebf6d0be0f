"""`prepare --inputs`, and the LMDBs of raw pixels that it writes."""

import shutil
from pathlib import Path

import numpy as np
from helpers import (
    photo,
    replace_in,
    save_image,
    train_file,
    tree,
)

from lmlt_arch.data.readers import LmdbReader


def test_pairs_of_several_scales_and_old_lmdbs_convert(data, basicsr):
    inputs = [data / "LR_bicubic/X4", data / "LR_bicubic/X2"]
    basicsr("prepare", data / "HR", "--inputs", *inputs, "--out", "both", "--lmdb")
    basicsr("prepare", data / "photos", "--out", "old", "--tiles", "--scale", 2, 4)
    basicsr("prepare", "old/HR.lmdb", "--inputs", "old/LR_bicubic_X4.lmdb", "--out", "new")
    for part in ("HR.lmdb", "LR_bicubic_X4.lmdb"):
        right, both, new = (LmdbReader(Path(root, part)) for root in (data, "both", "new"))
        assert both.is_raw and new.is_raw and not LmdbReader(Path("old", part)).is_raw
        for key in right.headers:
            assert np.array_equal(both.opaque(key), right.opaque(key))
            assert np.array_equal(new.opaque(f"{key}_s001"), right.opaque(key))


def test_pairs_that_do_not_fit_are_named_and_nothing_is_lost(basicsr):
    for name, side in (("a", 40), ("b", 40), ("c", 46)):
        save_image(photo(side, 40), f"gt/{name}.png")
        save_image(photo(20, 20), f"lq/{name}_lq.jpg")
    command = ("prepare", "gt", "--inputs", "lq", "--out", "set")
    assert "no input for a.png" in basicsr.refuses(*command, "--filename_tmpl", "{}_small")
    command += ("--filename_tmpl", "{}_lq")
    assert "--scale disagrees" in basicsr.refuses(*command, "--scale", 4)
    assert "c.png is 40x46" in basicsr.refuses(*command)
    assert LmdbReader(Path("set/HR.lmdb")).keys() == ["a", "b"]
    before = tree("set")
    assert "--force" in basicsr.refuses(*command)
    again = ("prepare", "set/HR.lmdb", "--inputs", "set/LR_bicubic_X2.lmdb", "--out", "set")
    assert "holds a source" in basicsr.refuses(*again, "--force")
    same_size = ("prepare", "gt", "--inputs", "gt", "--force", "--out")
    assert "would not match" in basicsr.refuses(*same_size, "set") and tree("set") == before
    swapped = ("prepare", "set/LR_bicubic_X2.lmdb", "--inputs", "set/HR.lmdb", "--out", "other")
    assert "ground truth first" in basicsr.refuses(*swapped)
    assert "LR_bicubic_X1.lmdb" in basicsr(*same_size, "restoring")


def test_a_corrupt_raw_image_is_named(data, basicsr):
    root = Path(shutil.copytree(data, "own"))
    database = root / "HR.lmdb/data.mdb"
    database.write_bytes(database.read_bytes().replace(b"P6\n60 52", b"P6\n60 53", 1))
    assert "HR.lmdb/4.ppm" in basicsr.refuses("check", "-opt", train_file(root))


def test_an_lmdb_of_png_values_under_ppm_names_reads_as_before(data, basicsr):
    basicsr("prepare", data / "photos", "--out", ".", "--tiles", "--scale", 2)
    replace_in(Path("HR.lmdb/meta_info.txt"), ".png", ".ppm")
    assert np.array_equal(LmdbReader(Path("HR.lmdb")).opaque("0_s001"), photo(48, 60))
