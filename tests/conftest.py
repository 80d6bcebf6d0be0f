import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("LMLT_ARCH_TEST_GPUS", "")
os.environ["TRITON_INTERPRET"] = "0" if os.environ["CUDA_VISIBLE_DEVICES"] else "1"

import importlib
import shutil
import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from helpers import PUBLISHED, REPOSITORY, checkpoint, need_triton, photo, save_image, upscaler

from lmlt_arch.cli import main
from lmlt_arch.common.errors import USER_CODE_PATHS, is_user_code
from lmlt_arch.config.user_classes import done_imports
from lmlt_arch.data.prepare import prepare
from lmlt_arch.engine import LOG
from lmlt_arch.weights.names import WEIGHTS_FOLDER

# For a test that lacks a download or a program. `.ci/run` provides them all, and sets this.
give_up = pytest.fail if os.environ.get("LMLT_ARCH_NO_SKIPS") else pytest.skip

PRELUDE = """\
import torch
from basicsr.models.sr_model import SRModel
from basicsr.utils.registry import *
from torch import nn
from lmlt_arch import LMLT, ESCANet
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Each test has its own working directory, cache and seed, and can reach no real host."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LMLT_ARCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LMLT_ARCH_MIRROR", "unset://")
    torch.manual_seed(0)
    return tmp_path


@pytest.fixture
def custom(monkeypatch):
    """Writes a file of the user's code. What it registers is gone after the test."""
    from basicsr.utils import registry

    for each in vars(registry).values():
        if isinstance(each, registry.Registry):
            monkeypatch.setattr(each, "_obj_map", dict(each._obj_map))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(code, file="custom/mine.py"):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text(PRELUDE + textwrap.dedent(code))
        return file

    yield write
    for name, module in list(sys.modules.items()):
        if name == "custom" or is_user_code(getattr(module, "__dict__", {}).get("__file__")):
            del sys.modules[name]
    USER_CODE_PATHS.clear()
    done_imports.clear()


def _downloaded(folder, names, copy):
    """Copies only what the tests know, since the clone's workspace may hold much more."""
    for name in names:
        source = REPOSITORY / folder / name
        if not source.exists():
            give_up(f"This needs {folder / name}. Run: make test-data")
        copy_files = shutil.copytree if source.is_dir() else shutil.copyfile
        copy_files(source, copy / name)
    return copy


@pytest.fixture(scope="session")
def published_weights(tmp_path_factory):
    """A folder with the authors' checkpoints."""
    names = [f"{name}.pth" for name in PUBLISHED]
    return _downloaded(WEIGHTS_FOLDER, names, tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="session")
def benchmarks(tmp_path_factory):
    """A folder with Set5 and Set14."""
    copy = tmp_path_factory.mktemp("benchmarks")
    return _downloaded(Path("datasets/benchmark"), ["Set5", "Set14"], copy)


@pytest.fixture(scope="session")
def programs():
    """Call it with the programs that a test needs. `.ci/run` installs them all."""

    def need(*names):
        missing = [str(name) for name in names if not shutil.which(name)]
        if missing:
            give_up(f"This needs {', '.join(missing)}: see docs/development.md")

    return need


@pytest.fixture
def device():
    """For the tests that `make gpu-test` takes to a GPU. Without one they run on the CPU."""
    return torch.device("cuda", 0) if os.environ["CUDA_VISIBLE_DEVICES"] else torch.device("cpu")


@pytest.fixture
def warnings_logged(monkeypatch):
    """BasicSR stops its logger from propagating, so pytest's `caplog` would miss them."""
    lines = []
    monkeypatch.setattr(LOG, "warning", lines.append)
    return lines


@pytest.fixture
def quick_interpreter(monkeypatch):
    """Spares Triton's interpreter two chores that change no result and take most of its time."""
    need_triton()
    interpreter = importlib.import_module("triton.runtime.interpreter")
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    usual = interpreter.InterpretedFunction.__call__

    def call(function, *arguments, **settings):
        """The launch has already put the interpreter into `tl`, which is all that ours use."""
        if function.fn.__module__.startswith("lmlt_arch"):
            return function.rewrite()(*arguments, **settings)
        return usual(function, *arguments, **settings)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("gpu")


class Printed(str):
    """What a command printed. It contains "a/b.png" also where Windows wrote a backslash."""

    def __contains__(self, text):
        return super().__contains__(text) or super().__contains__(text.replace("/", os.sep))


@dataclass
class Outcome:
    status: int
    text: str


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *words):
        self.capsys.readouterr()
        status = main([str(word) for word in words])
        return Outcome(status, Printed("".join(self.capsys.readouterr())))

    def __call__(self, *words):
        outcome = self.run(*words)
        assert outcome.status == 0, outcome.text
        return outcome.text

    def refuses(self, *words):
        outcome = self.run(*words)
        assert outcome.status == 1, outcome.text
        return outcome.text


@pytest.fixture
def basicsr(capsys):
    return Command(capsys)


@pytest.fixture
def weights(tmp_path_factory):
    return checkpoint(upscaler(), tmp_path_factory.mktemp("weights") / "net.pth")


@pytest.fixture
def upscale(basicsr, weights):
    def run(*words, status=0):
        outcome = basicsr.run("upscale", *words, "--weights", weights)
        assert outcome.status == status, outcome.text
        return outcome.text

    return run


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Eight small photos, prepared as folders and as LMDB."""
    root = tmp_path_factory.mktemp("data")
    for index in range(8):
        save_image(photo(48 + index, 60, seed=index), root / "photos" / f"{index}.png")
    for as_lmdb in (False, True):
        prepare([root / "photos"], root, (2, 4), as_lmdb, crop=False)
    return root
