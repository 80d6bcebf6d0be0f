"""What is imported when. How long that takes, only tools/startup.py says."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import (
    BASICSR,
    checkpoint,
    logged_steps,
    photo,
    pixels_of,
    python,
    save_image,
    train_file,
    upscaler,
)
from PIL import Image

from lmlt_arch.cli import COMMANDS

LIGHT = """
import contextlib, sys
before = set(sys.modules)
from lmlt_arch.cli import main
for words in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main(words.split())
new = {name.partition(".")[0] for name in set(sys.modules) - before}
print("Imported:", *sorted(new - sys.stdlib_module_names))
"""


def test_help_and_usage_errors_import_no_library():
    calls = ["--help", "--version", "", "trian", "upscale", "bench --rounds 0"]
    calls += ["upscale absent.png -o x --weights w.pth", "export --weights w.pth -o x.txt"]
    text = python(LIGHT, *calls, *(f"{command} --help" for command in COMMANDS))
    assert "Imported: lmlt_arch\n" in text and "lmlt-arch 0." in text
    assert text.count("usage: basicsr") == len(COMMANDS) + 5


WITHOUT_BASICSR = """
import sys, numpy, lmlt_arch
from lmlt_arch.cli import main
assert "fused" in lmlt_arch.load("net.pth").describe()
assert lmlt_arch.upscale(numpy.zeros((4, 4)), "net.pth").shape == (8, 8)
assert main("upscale in.png -o out.png --weights net.pth".split()) == 0
assert lmlt_arch.FFTLoss and lmlt_arch.LMLT and lmlt_arch.ESCANet
print("Slow:", {"basicsr", "torchvision", "torch._dynamo", "pydantic", "sympy"} & set(sys.modules))
"""


def test_loading_and_upscaling_do_not_import_basicsr():
    checkpoint(upscaler())
    save_image(photo(9, 9), "in.png")
    assert "Slow: set()" in python(WITHOUT_BASICSR)


JOINED = """
from basicsr.archs import build_network
from basicsr.losses import build_loss
from basicsr.models.sr_model import SRModel
import basicsr, importlib.machinery
assert type(build_network({"type": "LMLT", "dim": 8})) is lmlt_arch.LMLT
assert type(build_network({"type": "ESCANet_lmlt_arch"})) is lmlt_arch.ESCANet
assert type(build_loss({"type": "FFTLoss"})) is lmlt_arch.FFTLoss
assert type(basicsr.__spec__.loader) is importlib.machinery.SourceFileLoader
print("Taught by", SRModel.init_training_settings.__module__)
"""
ORDERS = {
    "a registry alone": """
import importlib.util, lmlt_arch
assert importlib.util.find_spec("basicsr").origin.endswith("__init__.py")
from basicsr.utils.registry import ARCH_REGISTRY
assert "LMLT" in ARCH_REGISTRY
""",
    "BasicSR first": """
import sys, torchvision.transforms.functional as functional
sys.modules["torchvision.transforms.functional_tensor"] = functional
import basicsr, lmlt_arch
""",
    "in a thread": """
import concurrent.futures, lmlt_arch
concurrent.futures.ThreadPoolExecutor().submit(__import__, "basicsr.train").result()
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("start", ORDERS.values(), ids=ORDERS)
def test_basicsr_has_our_parts_however_it_is_imported(start):
    assert "Taught by lmlt_arch" in python(start + JOINED)


@pytest.mark.slow
def test_a_fork_without_registries_still_imports():
    Path("basicsr/utils").mkdir(parents=True)
    Path("basicsr/__init__.py").write_text("print('The fork')")
    assert "The fork" in python("import lmlt_arch, basicsr")


HOST = """
import logging, os, signal, sys, warnings
import cv2, numpy, tifffile, torch, PIL.Image, PIL.ImageCms
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    seeds = torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()
    settings = PIL.Image.MAX_IMAGE_PIXELS, torch.get_num_threads(), torch.is_grad_enabled()
    lists = warnings.filters, sys.path, logging.root.handlers, os.environ.items()
    return handlers, seeds, settings, [list(each) for each in lists]
before = state()
from lmlt_arch import *
assert state() == before
upscale(numpy.zeros((4, 4)), "net.pth")
print("Unchanged:", state() == before)
"""


def test_importing_and_upscaling_leave_the_host_as_it_was():
    checkpoint(upscaler())
    assert "Unchanged: True" in python(HOST)


def test_a_command_leaves_the_host_as_it_was(basicsr):
    before = Image.MAX_IMAGE_PIXELS, signal.getsignal(signal.SIGTERM)
    image = save_image(photo(9, 9), "in.png")
    basicsr("upscale", image, "-o", "out", "--weights", checkpoint(upscaler()))
    assert before[0] and before == (Image.MAX_IMAGE_PIXELS, signal.getsignal(signal.SIGTERM))


def test_commands_run_outside_the_main_thread(data, basicsr):
    file = train_file(data, datasets__train__num_worker_per_gpu=1)
    weights = checkpoint(upscaler())
    with ThreadPoolExecutor(1) as thread:
        log = thread.submit(basicsr, "train", "-opt", file).result()
        words = ["upscale", data / "photos/0.png", "-o", "out.png", "--weights", weights]
        thread.submit(basicsr, *words).result()
    assert logged_steps(log)[-1] == 8 and pixels_of("out.png").shape == (96, 120, 3)


def test_a_missing_libgl_is_explained():
    Path("cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    script = [sys.executable, "-c", "import lmlt_arch, basicsr"]
    for command in (script, [*BASICSR, "prepare", ".", "--out", "set"]):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode and "apt-get install libgl1" in done.stderr
    assert "Traceback" not in done.stderr
