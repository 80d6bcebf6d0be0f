import importlib.util
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import REPOSITORY, logged, process, replace_in, scoring_file, tree

import lmlt_arch

# Runs a fork's script with our package out of reach. The alias is the one thing that any
# BasicSR 1.4.2 needs on a current torchvision.
WITHOUT_US = """
import runpy, sys, torchvision.transforms.functional as functional
sys.modules["lmlt_arch"] = None
sys.modules.setdefault("torchvision.transforms.functional_tensor", functional)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
OWN_LMLT = """
from basicsr.utils.registry import ARCH_REGISTRY, LOSS_REGISTRY
@ARCH_REGISTRY.register()
class LMLT: pass
@LOSS_REGISTRY.register()
class FFTLoss: pass
"""


def in_fork(*words):
    python = os.environ.get("LMLT_ARCH_FORK_PYTHON", sys.executable)
    return process(python, *words, cwd="fork", env=os.environ | {"PYTHONPATH": "."})


def copy_of(package):
    source = importlib.util.find_spec(package).submodule_search_locations[0]
    return Path(shutil.copytree(source, f"fork/{package}"))


def train_in_fork(package, recipe, data):
    folder = Path("fork/datasets")
    (folder / "benchmark").mkdir(parents=True)
    for name in ("DIV2K", *(f"benchmark/{s}" for s in ("Set5", "Set14", "B100", "Urban100"))):
        (folder / name).symlink_to(data)
    short = [
        "datasets:train:gt_size=32",
        "datasets:train:batch_size_per_gpu=2",
        "train:total_iter=4",
    ]
    short += ["datasets:train:num_worker_per_gpu=0", "logger:print_freq=1", "network_g:n_blocks=1"]
    file = f"options/lmlt_arch/train_{recipe}.yml"
    return in_fork(
        "-c", WITHOUT_US, f"{package}/train.py", "-opt", file, "--force_yml", "num_gpu=0", *short
    )


@pytest.mark.slow
def test_a_copy_of_basicsr_that_owns_the_name_trains_and_tests_without_us(data, basicsr):
    (copy_of("basicsr") / "archs/lmlt_arch.py").write_text(OWN_LMLT)
    before = tree("fork")
    text = basicsr("install", "fork")
    assert "ours is LMLTPlugin" in text and "basicsr/train.py" in text
    assert before.items() <= tree("fork").items()
    log = train_in_fork("basicsr", "LMLT_Tiny_x2", data)
    assert "Loss [L1FFTLoss]" in log and len(logged(log, "l_pix")) == 4

    weights = "experiments/LMLT_Tiny_x2/models/net_g_latest.pth"
    forced = ["--force_yml", f"path:pretrain_network_g={weights}", "network_g:n_blocks=1"]
    file = "options/lmlt_arch/test_LMLT_Tiny_x2.yml"
    tested = in_fork("-c", WITHOUT_US, "basicsr/test.py", "-opt", file, *forced)
    assert logged(tested, "# psnr")[0] == logged(log, "# psnr")[-1]
    assert lmlt_arch.load(f"fork/{weights}").scale == 2


@pytest.mark.slow
def test_the_real_realesrgan_package_trains_without_us(data, basicsr):
    copy_of("realesrgan")
    assert "realesrgan/train.py" in basicsr("install", "fork")
    log = train_in_fork("realesrgan", "ESCANet_Base_x2", data)
    assert "Network [ESCANet]" in log and len(logged(log, "l_pix")) == 4


@pytest.mark.slow
def test_importing_us_in_a_fork_that_owns_the_names_leaves_ours_reachable():
    archs = copy_of("basicsr") / "archs"
    (archs / "lmlt_arch.py").write_text(OWN_LMLT)
    shutil.copy(REPOSITORY / "lmlt_arch/archs/escanet_arch.py", archs)  # copied by hand
    script = """
import lmlt_arch
from basicsr.utils.registry import ARCH_REGISTRY as archs, LOSS_REGISTRY as losses
print(archs.get("LMLT").__module__, archs.get("ESCANet").__module__)
print(archs.get("LMLT_lmlt_arch") is lmlt_arch.LMLT)
print(losses.get("FFTLoss_lmlt_arch") is lmlt_arch.FFTLoss)
"""
    output = process(sys.executable, "-c", script, cwd="fork")
    assert "basicsr.archs.lmlt_arch basicsr.archs.escanet_arch\nTrue\nTrue" in output


def make_tree(files):
    for name, text in files.items():
        Path("fork", name).parent.mkdir(parents=True, exist_ok=True)
        Path("fork", name).write_text(text)


REGISTRY = """
class Registry(dict):
    def register(self):
        def add(kind):
            assert kind.__name__.lower() not in self
            self[kind.__name__.lower()] = kind
        return add
ARCH_REGISTRY = Registry()
"""
SCAN = """
import importlib, pathlib, sys, torch
archs = sys.argv[1]
modules = [importlib.import_module(f"{archs.replace('/', '.')}.{path.stem}")
           for path in sorted(pathlib.Path(archs).glob("*_arch.py"), reverse=True)]
registry = sys.modules.get(archs.split("/")[0] + ".utils.registry")
for name in sys.argv[2:]:
    by_name = [getattr(module, name) for module in modules if hasattr(module, name)]
    kind = registry.ARCH_REGISTRY[name.lower()] if registry else by_name[0]
    print(kind(dim=8, n_blocks=1, scale=3)(torch.rand(1, 3, 4, 5)).shape)
"""


@pytest.mark.parametrize("archs", ["traiNNer/archs", "neosr/archs", "basicsr/models/archs"])
@pytest.mark.slow
def test_hosts_with_their_own_option_format_get_only_the_networks(archs, basicsr):
    host = archs.partition("/")[0]
    names = ["LMLT", "ESCANet"]
    make_tree(
        {f"{host}/__init__.py": "", f"{host}/utils/__init__.py": "", f"{archs}/__init__.py": ""}
    )
    if host != "basicsr":
        theirs = f"from {host}.utils.registry import *\n@ARCH_REGISTRY.register()\ndef lmlt(): pass"
        make_tree({f"{host}/utils/registry.py": REGISTRY, f"{archs}/lmlt_arch.py": theirs})
        names[0] = "LMLTPlugin"
    assert f"type: {names[0]}," in basicsr("install", "fork")
    assert not Path("fork/options").exists()
    assert in_fork("-c", SCAN, archs, *names).count("[1, 3, 12, 15]") == 2


def test_a_checkout_without_an_init_file_is_no_longer_shadowed(basicsr):
    make_tree({"basicsr/models/archs/__init__.py": "", "basicsr/train.py": ""})
    Path("fork/basicsr/train.py").write_text("import basicsr; print(*basicsr.__path__)")
    assert "PYTHONPATH=. python basicsr/train.py" in basicsr("install", "fork")
    assert str(Path("fork/basicsr").resolve()) in in_fork("basicsr/train.py")


def test_install_is_safe_to_repeat(basicsr):
    assert "no BasicSR fork" in basicsr.refuses("install", ".")
    make_tree({"hat/archs/__init__.py": "", "hat/train.py": ""})
    before = tree("fork")
    assert "Would write" in basicsr("install", "fork", "--dry-run") and tree("fork") == before
    basicsr("install", "fork")
    installed = tree("fork")
    assert "already" in basicsr("install", "fork") and tree("fork") == installed
    with open("fork/hat/archs/lmlt_arch.py", "a") as file:
        file.write("# mine\n")
    edited = tree("fork")
    assert "--force" in basicsr.refuses("install", "fork") and tree("fork") == edited
    basicsr("install", "fork", "--force")
    assert tree("fork") == installed


def test_the_forks_single_loss_is_the_recipes_two(basicsr):
    make_tree({"hat/archs/__init__.py": ""})
    basicsr("install", "fork")
    options = Path("fork/options/lmlt_arch/train_ESCANet_Base_x4.yml").read_text()
    assert "fft_opt" not in options and re.search(r"L1FFTLoss, .*fft_weight: 0.1\b", options)
    loss = runpy.run_path("fork/hat/archs/l1_fft_loss_arch.py")["L1FFTLoss"](fft_weight=0.1)
    a, b = torch.rand(2, 1, 3, 8, 8)
    assert torch.isclose(loss(a, b), (a - b).abs().mean() + lmlt_arch.FFTLoss(0.1)(a, b))


OWN_FILES = {
    "custom/__init__.py": "import pathlib  # a fork's would import every file beside it\n",
    "custom/gate.py": "# coding: latin-1\nFACTOR = len('é')\n",
    "custom/parts/blocks.py": """\
import gate, torch
from lmlt_arch.archs.lmlt_arch import CCM
class Mixer(CCM):
    def forward(self, x):
        from custom.gate import FACTOR
        return torch.tanh(super().forward(x)) * FACTOR * gate.FACTOR
""",
    "custom/arch_util.py": "OFFSET = 0.25\n",
    "custom/mine.py": """\
import custom.parts.blocks
import lmlt_arch
from basicsr.archs.arch_util import OFFSET
from basicsr.utils.registry import ARCH_REGISTRY, LOSS_REGISTRY
from .parts import (
    blocks as again,
)
@LOSS_REGISTRY.register()
class ForksOwnLoss: pass
@ARCH_REGISTRY.register()
class Mine(lmlt_arch.LMLT):
    def __init__(self, **options):
        super().__init__(**options)
        assert again is custom.parts.blocks
        self.feats[0].ccm = again.Mixer(options["dim"], 5)
    def forward(self, x):
        return super().forward(x) + OFFSET
""",
    "custom/private.py": "SECRET = 1\n",
}


def write_own_files():
    for name, text in OWN_FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="latin-1", newline="\r\n")


@pytest.mark.slow
def test_ones_own_network_trains_in_a_fork_and_scores_the_same_here(custom, data, basicsr):
    write_own_files()
    (copy_of("basicsr") / "archs/theirs_arch.py").write_text(
        OWN_LMLT.replace("FFTLoss", "ForksOwnLoss")
    )
    assert "add: --network NAME" in basicsr("install", "fork")
    assert "`type: Mine`" in basicsr("install", "fork", "--network", "Mine")
    assert "already" in basicsr("install", "fork", "--network", "Mine")
    assert not list(Path("fork").rglob("private.py"))
    Path("custom").rename("out_of_reach")
    replace_in(Path("fork/options/lmlt_arch/train_LMLT_Tiny_x2.yml"), "LMLTPlugin", "Mine")
    log = train_in_fork("basicsr", "LMLT_Tiny_x2", data)
    assert "Network [Mine]" in log

    Path("out_of_reach").rename("custom")
    network = {"type": "Mine", "dim": 36, "n_blocks": 1, "upscaling_factor": 2}
    weights = "fork/experiments/LMLT_Tiny_x2/models/net_g_latest.pth"
    here = basicsr("test", "-opt", scoring_file(data, weights, network_g=network))
    assert logged(here, "# psnr")[0] == pytest.approx(logged(log, "# psnr")[-1], abs=1e-3)
    shutil.copy(weights, "moved.pth")  # away from the run's option file
    assert type(lmlt_arch.load("moved.pth")).__name__ == "Mine"


@pytest.mark.slow
@pytest.mark.parametrize("archs", ["neosr/archs", "basicsr/models/archs"])
def test_it_also_reaches_hosts_without_basicsrs_registry(archs, custom, basicsr):
    write_own_files()
    host = archs.partition("/")[0]
    make_tree({f"{host}/__init__.py": "", f"{archs}/__init__.py": ""})
    name = "Mine"
    if host == "neosr":
        make_tree({"neosr/utils/registry.py": REGISTRY, "neosr/other.py": "def mine(): pass"})
        name = "MinePlugin"
    assert f"`type: {name}`" in basicsr("install", "fork", "--network", "Mine")
    without_us = "import sys; sys.modules['lmlt_arch'] = None"
    assert "[1, 3, 12, 15]" in in_fork("-c", without_us + SCAN, archs, name)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("from lmlt_arch import FFTLoss", "mine.py uses lmlt_arch.FFTLoss"),
        ("import lmlt_arch\ndef teacher(): lmlt_arch.load('x')", "mine.py uses lmlt_arch.load"),
        ("import lmlt_arch.engine.devices", "mine.py uses lmlt_arch.engine.devices"),
        ("from basicsr.archs.arch_util import Upsample", "basicsr.archs.arch_util.Upsample, which"),
    ],
)
def test_a_network_that_cannot_travel_says_why(line, cause, custom, basicsr):
    make_tree({"basicsr/archs/arch_util.py": "def make_layer(): pass"})
    Path("custom").mkdir()
    Path("custom/mine.py").write_text(f"{line}\nimport torch\nclass Mine(torch.nn.Module): pass")
    before = tree("fork")
    assert cause in basicsr.refuses("install", "fork", "--network", "Mine")
    assert "not defined in custom/" in basicsr.refuses("install", "fork", "--network", "EDSR")
    assert tree("fork") == before


def test_an_imported_file_travels_with_its_neighbour_and_names_its_libraries(custom, basicsr):
    make_tree({"hat/archs/__init__.py": ""})
    custom("", "lab/neighbour.py")
    custom("import os, yaml, neighbour\nclass Mine(nn.Module): pass", "lab/alone.py")
    text = basicsr("install", "fork", "--import", "lab/alone.py", "--network", "Mine")
    assert "It needs yaml." in text and "mine_arch_files/neighbour.py" in text
    del sys.modules["neighbour"]


@pytest.mark.slow
def test_a_subclass_from_a_fork_never_runs_as_its_base_class(custom, basicsr):
    make_tree({"hat/archs/__init__.py": ""})
    custom("class Brighter(LMLT):\n    def forward(self, x): return super().forward(x) + 0.25")
    basicsr("install", "fork", "--network", "Brighter")
    save = """
from hat.archs.brighter_arch import Brighter
state = Brighter(dim=8, n_blocks=1).state_dict()
torch.save({"params": state}, "../wrapped.pth")
torch.save(state, "../bare.pth")
"""
    alias = WITHOUT_US.partition("del sys.argv")[0]
    in_fork("-c", f"{alias}import torch{save}")
    for file in ("wrapped.pth", "bare.pth"):
        assert type(lmlt_arch.load(file)).__name__ == "Brighter"


def test_two_networks_of_one_name_cannot_both_travel(custom, basicsr):
    make_tree({"hat/archs/__init__.py": ""})
    for name in "ab":
        custom("class Net(nn.Module): pass", f"custom/{name}.py")
    assert "as Net" in basicsr.refuses("install", "fork", "--network", "a.Net", "b.Net")
