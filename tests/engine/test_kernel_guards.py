import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    checkpoint,
    gap,
    only_on_linux,
    photo,
    process,
    save_image,
    scrambled,
    tree,
    upscaler,
)

from lmlt_arch import LMLT, ESCANet, load
from lmlt_arch.engine.cpu import native
from lmlt_arch.engine.cpu.packing import pack
from lmlt_arch.families import family_of
from lmlt_arch.families.layers import Convolution


def request(network, height=9, width=70):
    family = family_of(network)
    scale = network.scale
    return family.packing.entry, {
        "weights": pack(family.packing.layers(network)),
        "input": np.zeros((1, 3, height, width), np.float32),
        "output": np.full((1, 3, height * scale, width * scale), np.nan, np.float32),
        **{"batch": 1, "height": height, "width": width, "scale": scale},
        "blocks": len(family.blocks(network)),
    }


def layer_requests():
    def floats(*shape):
        return np.full(shape, np.nan, np.float32)

    conv = {"weights": pack([Convolution(np.ones((5, 18)), np.ones(5))]), "input": floats(3, 4, 2)}
    conv |= {"batch": 1, "height": 3, "width": 4}
    windows = {"input": floats(2, 64, 9), "batch": 2, "width": 3}
    return [
        ("convolve", conv | {"output": floats(3, 4, 5)}),
        ("convolve_backward", conv | {"gradient": floats(3, 4, 5), "output": floats(36, 2, 32)}),
        ("attend", windows | {"output": floats(2, 64, 3)}),
        ("attend_backward", windows | {"gradient": floats(2, 64, 3), "output": floats(2, 64, 9)}),
    ]


@pytest.mark.parametrize("build", native.runnable())
def test_every_entry_refuses_every_wrong_length(build):
    kernel = native.runnable()[build]
    for entry, fields in (request(LMLT(8, 2)), request(ESCANet(8, 2)), *layer_requests()):
        for name, value in fields.items():
            if isinstance(value, int):
                wrong = [value + 1, value - 1, -value]
            else:
                wrong = [value.ravel()[:-1], np.append(value, value.flat[0]), value[:0]]
            for other in wrong:
                with pytest.raises(RuntimeError, match="wrong length"):
                    kernel.call(entry, **fields | {name: other})
        assert np.isnan(fields["output"]).all()
        kernel.call(entry, **fields)


def test_layers_that_do_not_fit_each_other_are_refused():
    network = LMLT(8, 1)
    network.to_img = LMLT(8, 1, scale=2).to_img
    for entry, fields in (request(network), ("run_lmlt", request(ESCANet(8, 1))[1])):
        with pytest.raises(RuntimeError, match="wrong length"):
            native.chosen().call(entry, **fields)


def test_a_request_of_another_version_is_refused(monkeypatch):
    kernel = native.chosen()
    entry, fields = request(LMLT(8, 1))
    version = native.version()
    monkeypatch.setattr(native, "version", lambda: version ^ 1)
    with pytest.raises(RuntimeError, match="another version"):
        kernel.call(entry, **fields)


@pytest.mark.parametrize("stale", ["the source has changed", "it has no version"])
def test_a_library_from_another_build_is_not_used(stale, monkeypatch, workspace, programs):
    folder = shutil.copytree(native.FOLDER, workspace / "kernel")
    if stale == "the source has changed":
        with (folder / "lmlt.h").open("a") as header:
            header.write("// newer\n")
    else:
        programs("gcc")
        Path("old.c").write_text("int best_build() { return 0; } int run_lmlt() { return 0; }")
        process("gcc", "-shared", "old.c", "-o", next(folder.glob("generic.*")))
    monkeypatch.setattr(native, "FOLDER", folder)
    for cached in ("version", "runnable"):
        monkeypatch.setattr(native, cached, getattr(native, cached).__wrapped__)
    network = scrambled(LMLT(8, 1))
    images = torch.rand(1, 3, 9, 9)
    with pytest.warns(UserWarning, match="another build.*Install"):
        model = load(checkpoint(network))
        assert "PyTorch path" in model.describe() and gap(model(images), network(images)) < 1e-5


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def signalled_during(fields, handler, call):
    """Sends SIGINT once the kernel has finished the first image of its batch."""

    def send():
        while np.isnan(fields["output"].flat[0]):
            pass
        signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, handler)
    sender = threading.Thread(target=send, daemon=True)
    try:
        sender.start()
        call()
    finally:
        sender.join()
        signal.signal(signal.SIGINT, before)


def long_request(kind, batch):
    entry, fields = request(kind(36, 4, scale=1), 128, 128)
    arrays = {name: fields[name].repeat(batch, axis=0) for name in ("input", "output")}
    return entry, fields | arrays | {"batch": batch}


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_ctrl_c_ends_a_call_part_way(kind, two_threads):
    entry, fields = long_request(kind, batch=600)
    with pytest.raises(KeyboardInterrupt):
        signalled_during(
            fields, signal.default_int_handler, lambda: native.chosen().call(entry, **fields)
        )
    assert np.isnan(fields["output"][300:]).all()


def test_a_handler_that_raises_nothing_runs_and_the_call_goes_on(two_threads):
    entry, fields = long_request(LMLT, batch=60)
    unfinished = []
    signalled_during(
        fields,
        lambda *_: unfinished.append(np.isnan(fields["output"][-1]).any()),
        lambda: native.chosen().call(entry, **fields),
    )
    assert unfinished == [True] and np.array_equal(fields["output"][-1], fields["output"][0])


SLOW_ENCODER = """
import os, signal, threading
from lmlt_arch.cli.process import run
from lmlt_arch.upscaling import files
def encode_for_ever(*_):
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()
files.write_images = encode_for_ever
signal.signal(signal.SIGINT, signal.default_int_handler)
run()
"""


@only_on_linux("Windows cannot send Ctrl-C to one process")
def test_ctrl_c_does_not_wait_for_the_encoder_and_leaves_no_file():
    words = [save_image(photo(9, 9), "in.png"), "-o", "out", "--weights", checkpoint(upscaler())]
    command = [sys.executable, "-c", SLOW_ENCODER, "upscale", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 130 and "Traceback" not in done.stderr and not tree("out")
