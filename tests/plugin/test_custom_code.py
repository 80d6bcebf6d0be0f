"""The user's own code: how it is found, how far it reaches, and how its faults are shown."""

import re
import sys
from pathlib import Path

import pytest
import torch
from forked import Forked, two_ranks
from helpers import logged, logged_steps, saved, scores_of, train_file, weight_gap

from lmlt_arch import LMLT, load

NETWORK = """
    @ARCH_REGISTRY.register()
    class Mine(nn.Sequential):
        def __init__(self, width=4):
            super().__init__(nn.Conv2d(3, width, 1), nn.Conv2d(width, 12, 1), nn.PixelShuffle(2))
"""
THE_REST = """
    @LOSS_REGISTRY.register()
    class Cubed(nn.Module):
        def forward(self, result, gt):
            return (result - gt).abs().pow(3).mean()

    @METRIC_REGISTRY.register()
    def worst(img, img2, times=1):
        return times * float(abs(img.astype(float) - img2).max())

    @DATASET_REGISTRY.register()
    class Noise(torch.utils.data.Dataset):
        def __init__(self, opt):
            self.count = opt["count"]

        def __len__(self):
            return self.count

        def __getitem__(self, index):
            gt = torch.rand(3, 16, 16)
            return {"gt": gt, "lq": gt[:, ::2, ::2], "lq_path": str(index)}

    @MODEL_REGISTRY.register()
    class Dimmed(SRModel):
        def optimize_parameters(self, current_iter):
            self.lq = self.lq * 0.9
            super().optimize_parameters(current_iter)
"""
MINE = {"network_g": {"type": "Mine"}}
NOISE = {"name": "Noise", "type": "Noise", "count": 4, "batch_size_per_gpu": 2}
EVERYTHING = MINE | {
    "model_type": "Dimmed",
    "datasets__train": NOISE | {"num_worker_per_gpu": 1},
    "train__losses": [{"type": "Cubed"}],
    "val__metrics__worst": {"type": "worst", "times": 2, "better": "lower"},
}


@pytest.mark.slow
def test_all_five_kinds_train_and_test_and_reach_spawned_workers(custom, data, basicsr):
    custom(NETWORK)
    custom(THE_REST, "custom/parts/datasets.py")
    file = train_file(data, **EVERYTHING)
    spawn = "import multiprocessing; multiprocessing.set_start_method('spawn', force=True)"
    with Forked("train", "-opt", file, "--force_yml", "name=spawned", prelude=spawn) as run:
        assert run.finish() and run.returncode == 0, run.text
    log = basicsr("train", "-opt", file)
    assert "importing custom/mine.py, custom/parts/datasets.py" in log
    assert len(logged(log, "l_cubed")) == len(logged(log, "l_freq")) == 8
    assert weight_gap(saved(), saved("spawned")) == 0
    basicsr("test", "-opt", file)
    assert scores_of()["scores"]["Held"]["worst"] == pytest.approx(
        logged(log, "# worst")[-1], abs=1e-3
    )
    assert scores_of()["lower_is_better"] == ["worst"]
    assert not list(Path("custom").rglob("__pycache__"))


@pytest.mark.slow
def test_every_rank_imports_it(custom, data):
    custom(NETWORK)
    custom(THE_REST, "elsewhere/rest.py")
    first, second = two_ranks(
        "train", "-opt", train_file(data, **EVERYTHING), "--import", "elsewhere/rest.py"
    )
    with first, second:
        texts = first.finish(), second.finish()
    assert (first.returncode, second.returncode) == (0, 0), texts
    assert logged_steps(texts[0])[-1] == 8 and all("importing custom/mine.py" in t for t in texts)


def test_it_is_left_alone_until_a_name_is_unknown(custom, data, basicsr):
    custom("raise SystemExit")
    assert "ready to train" in basicsr("check", "-opt", train_file(data))
    assert "SystemExit" in basicsr.refuses("check", "-opt", train_file(data, **MINE))


@pytest.mark.parametrize("name", ["ESCANet", "L1Loss"])
def test_a_taken_name_is_refused_before_the_built_in_one_trains(name, custom, data, basicsr):
    custom(f"raise SystemExit\nclass {name}: pass")
    text = basicsr.refuses("train", "-opt", train_file(data))
    assert re.search(f"mine.py defines {name}, but that name is taken", text)
    assert not Path("experiments").exists()


def test_a_discriminator_alone_brings_it_in(custom, data, basicsr):
    custom(NETWORK)
    gan = {"model_type": "SRGANModel", "network_d": {"type": "Mine"}, "train__fft_opt": None}
    gan["train__optim_d"] = {"type": "Adam", "lr": 0.001}
    gan["train__gan_opt"] = {"type": "GANLoss", "gan_type": "vanilla"}
    assert "ready to train" in basicsr("check", "-opt", train_file(data, **gan))


@pytest.mark.parametrize("line", ["import mine", "from . import mine", "from custom import mine"])
def test_one_file_reaches_another_and_each_runs_once(line, custom, data, basicsr):
    custom(NETWORK)
    custom(line, "custom/a first one.py")
    custom(line, "custom/random.py")
    custom("raise ValueError", "custom/.ipynb_checkpoints/mine.py")
    file = train_file(data, **MINE)
    assert "ready" in basicsr("check", "-opt", file, "--import", "custom/random.py")


@pytest.mark.parametrize("source", ["lab/nets/first.py", "lab.nets.first", "alone.py", "alone"])
def test_import_takes_a_file_or_a_module(source, custom, data, basicsr):
    custom(NETWORK, "lab/second.py")
    custom("from .. import second", "lab/nets/first.py")
    custom("", "lab/__init__.py")
    custom("", "lab/nets/__init__.py")
    custom(NETWORK, "alone.py")
    file = train_file(data, **MINE)
    assert "nothing is registered as Mine" in basicsr.refuses("check", "-opt", file)
    assert f"Importing {source}." in basicsr("check", "-opt", file, "--import", source)


def test_what_cannot_be_imported_is_named(custom, data, basicsr):
    causes = {
        "absent.py": "no file",
        "absent": "no module absent",
        custom("", "lab/json.py"): "another module is named json",
        custom("", "net.v2.py"): "has a dot",
    }
    for source, cause in causes.items():
        assert cause in basicsr.refuses("check", "-opt", train_file(data), "--import", source)


@pytest.mark.parametrize("name", ["trap", "trap.Mine", "trap.py", "trap:Mine"])
def test_neither_options_nor_weights_name_code(name, custom, data, basicsr, monkeypatch):
    custom("open('sprung', 'w')", "trap.py")
    monkeypatch.syspath_prepend(".")
    file = train_file(data, network_g={"type": name})
    assert "nothing is registered" in basicsr.refuses("check", "-opt", file)
    torch.save({"params": LMLT(8, 1).state_dict(), "network_g": {"type": name}}, "net.pth")
    with pytest.raises(ValueError, match=f"nothing is registered as {name}"):
        load("net.pth")
    assert not Path("sprung").exists()


FAULTS = {
    "syntax": ("def __len__(self):", "def __len__(self) 1 / 0"),
    "import": ("@LOSS_REGISTRY.register()", "1 / 0"),
    "constructor": ("nn.Conv2d(3, width, 1)", "1 / 0"),
    "forward": ("PixelShuffle(2))", "PixelShuffle(2))\n        def forward(self, x): 1 / 0"),
    "loss": ("pow(3)", "pow(1 / 0)"),
    "metric": ("times * ", "1 / 0 * "),
    "data set": ('opt["count"]', "1 / 0"),
    "worker": ("torch.rand(3, 16, 16)", "1 / 0"),
    "model": ("* 0.9", "* (1 / 0)"),
}


@pytest.mark.parametrize(("old", "new"), FAULTS.values(), ids=FAULTS)
def test_a_fault_shows_their_traceback(old, new, custom, data, basicsr):
    custom((NETWORK + THE_REST).replace(old, new))
    text = basicsr.refuses("train", "-opt", train_file(data, **EVERYTHING))
    assert re.search(r'custom.mine.py", line \d+.*\n.*1 / 0', text), text
    assert not Path("experiments").exists()


def test_a_file_that_their_code_misses_in_mid_run_shows_it_too(custom, data, basicsr):
    custom(NETWORK + THE_REST.replace("* 0.9", "* (current_iter < 3 or open('gone.npy'))"))
    text = basicsr.refuses("train", "-opt", train_file(data, **EVERYTHING))
    assert "open('gone.npy')" in text and "iteration 2 is saved" in text


def test_init_makes_the_folder_and_keeps_an_edited_note(basicsr):
    basicsr("init", "space")
    note = Path("space/custom/README.md")
    assert "ARCH_REGISTRY" in note.read_text()
    note.write_text("Mine")
    basicsr("init", "space", "--force")
    assert note.read_text() == "Mine"


def test_a_built_in_optimizer_never_runs_in_place_of_the_users(custom, data, basicsr):
    custom("def Adam(*arguments, **settings): pass")
    text = basicsr.refuses("check", "-opt", train_file(data))
    assert "mine.py defines Adam, but that name is taken" in text

    custom("class Adam(torch.optim.Adam):\n    def step(self): raise ValueError('the user\\'s')")
    custom("from torch.optim import Adam", "custom/zoo.py")
    del sys.modules["custom.mine"]
    assert "the user's" in basicsr.refuses("check", "-opt", train_file(data))
