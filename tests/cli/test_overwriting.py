"""No command replaces a file unasked, and an output's name leads back to one input."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from analysis.test_report import result
from forked import Forked
from helpers import (
    checkpoint,
    only_on_linux,
    photo,
    pixels_of,
    save_image,
    train_file,
    tree,
    upscaler,
)

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import (
    PARTIAL_PREFIX,
    atomic,
    check_outputs,
    clear_leftovers,
    write_atomically,
)

COMMANDS = [
    "upscale in.png --weights net.pth -o out.png",
    "adapt --weights net.pth --blocks 2 -o out.pth",
    "export --weights net.pth -o out.safetensors",
    "damage -opt train.yml --pairs 1 -o out.png",
    "report -o out.tex",
    "report --no-built-in --plot out.pdf",
    "compare in.png --weights net.pth -o out.png",
    "features in.png --weights net.pth -o out.png",
    "lam in.png --downscale --weights net.pth -o out.png",
    "profile --weights net.pth --size 8x8 --rounds 1 -o out.png",
    "bench --weights net.pth --size 8x8 --against plain --no-memory --rounds 1 --json out.json",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_an_output_is_replaced_only_by_force_and_keeps_its_mode(command, data, basicsr):
    save_image(photo(24, 24), "in.png")
    checkpoint(upscaler())
    result("mine", 30)
    degraded = {"type": "DamagedPhotoDataset", "dataroot_lq": None, "damage": "photo"}
    train_file(data, **{f"datasets__train__{key}": value for key, value in degraded.items()})
    out = Path(command.split()[-1])
    out.write_text("my work")
    out.chmod(0o640)
    mode = out.stat().st_mode
    before = tree(".")
    text = basicsr.refuses(*command.split())
    assert text.count("\n") == 1 and f"{out} would be overwritten. Pass --force" in text
    assert tree(".") == before
    basicsr(*command.split(), "--force")
    assert out.read_bytes() != b"my work" and out.stat().st_mode == mode
    assert tree(".").keys() == before.keys()


def test_originals_in_the_output_folder_and_inputs_are_kept(upscale):
    for name in ("photos/a.png", "photos/b.png", "photos/best/a.png"):
        save_image(photo(9, 9), name)
    Path("link").symlink_to("photos")
    before = tree("photos")
    assert "best/a.png would be overwritten" in upscale("photos", "-o", "photos/best", status=1)
    for words in ("photos -o link", "photos/a.png -o photos/a.png"):
        for flag in ("--force", "--skip-existing"):
            assert "would overwrite input" in upscale(*words.split(), flag, status=1)
    assert tree("photos") == before


def test_a_file_that_appears_during_the_work_is_kept():
    with pytest.raises(UserError, match="overwritten"), atomic(Path("a"), replace=False) as draft:
        draft.write_text("ours")
        Path("a").write_text("theirs")
    assert tree(".") == {Path("a"): b"theirs"}


@pytest.mark.parametrize(("first", "second"), [("a.png", "a.bmp"), ("a.bmp", "a.png")])
def test_an_input_that_is_added_gets_an_output_of_its_own(first, second, upscale):
    colours = {first: 50, second: 200}
    for name, colour in colours.items():
        save_image(np.full((8, 8), colour, np.uint8), f"in/{name}")
        upscale("in", "-o", "out", "--skip-existing")
    for name, colour in colours.items():
        assert abs(int(pixels_of(f"out/{name}.png")[8, 8]) - colour) <= 1
    assert "Skipped 2" in upscale("in", "-o", "out", "--skip-existing")


@only_on_linux("Two of its inputs differ only in case")
def test_inputs_never_share_an_output(upscale):
    names = ["x/a.png", "y/a.png", "x/b.png", "x/b.bmp", "x/b.bmp.png", "x/c.png", "x/C.png"]
    text = upscale(*(save_image(photo(8, 8), name) for name in names), "-o", "out", status=1)
    expected = ["x/a.png.png", "y/a.png.png", "b.png.png", "b.bmp.png", "b.bmp.png.png"]
    assert set(tree("out")) == {Path("out", name) for name in expected}
    assert "Cannot upscale x/c.png" in text and "Cannot upscale x/C.png" in text


def test_a_files_name_is_never_taken_for_a_folder(upscale):
    files = [save_image(photo(8, 8), f"in/{name}.png") for name in "ab"]
    for inputs in (files, ["in"]):
        assert "names one file" in upscale(*inputs, "-o", "x.avif", status=1)
    assert not Path("x.avif").exists()


def test_outputs_beside_their_inputs_are_not_upscaled_again(upscale):
    save_image(photo(8, 8), "dir/a.jpg")
    for format_ in ("png", "webp", "tif"):
        upscale("dir", "-o", "dir", "--suffix", "_large", "--format", format_)
    assert {path.stem for path in tree("dir")} == {"a", "a_large"} and len(tree("dir")) == 4

    save_image(photo(8, 8), "bare/a.jpg")
    upscale("bare", "-o", "bare")
    for flags in (["--force"], ["--format", "webp"]):
        assert "Use --suffix" in upscale("bare", "-o", "bare", *flags, status=1)


def test_writers_in_one_folder_do_not_clear_each_others_files_or_the_users():
    save_image(photo(8, 8), "out/.partial-notes/a.png")

    def write(number):
        path = Path(f"out/{number}")
        check_outputs([path], force=False)
        write_atomically(path, b"whole")
        clear_leftovers(path.parent)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(300)))
    assert len(list(Path("out").iterdir())) == 301 and Path("out/.partial-notes/a.png").exists()


@pytest.mark.parametrize(
    ("command", "module", "work"),
    [
        ("adapt --blocks 2 -o out/a.pth", "adapting.resizing", "deepened"),
        ("export -o out/a.onnx", "exporting.onnx_export", "check"),
    ],
)
@pytest.mark.slow
def test_a_kill_during_the_work_leaves_nothing(command, module, work, weights):
    Path("out").mkdir()
    prelude = f"import os, lmlt_arch.{module} as m; m.{work} = lambda *a, **k: os._exit(9)"
    with Forked(*command.split(), "--weights", weights, prelude=prelude) as run:
        run.finish()
    assert run.returncode == 9 and not list(Path("out").iterdir())


@pytest.mark.slow
def test_what_a_kill_in_a_write_leaves_goes_with_the_next_command(weights, basicsr):
    command = ("export", "--weights", weights, "-o", "out/a.safetensors")
    with Forked(*command, prelude="import os; os.fsync = lambda _: os._exit(9)") as run:
        run.finish()
    assert tree("out") and not Path("out/a.safetensors").exists()
    basicsr(*command)
    assert set(tree("out")) == {Path("out/a.safetensors")}


def test_a_lock_is_cleared_though_its_partial_file_was_never_made(tmp_path):
    lock = tmp_path / f"{PARTIAL_PREFIX}{'0' * 32}.lock"
    lock.touch()
    clear_leftovers(tmp_path)
    assert not lock.exists()
