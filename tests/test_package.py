import copy
import inspect
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.request
import zipfile
from pathlib import Path

import check_wheel
import pytest
import torch
import yaml
from basicsr.models import build_model
from helpers import (
    REPOSITORY,
    free_port,
    logged_steps,
    photo,
    pixels_of,
    process,
    save_image,
    scoring_file,
    train_file,
)

import lmlt_arch
from lmlt_arch.cli import COMMANDS, main
from lmlt_arch.config import schema
from lmlt_arch.training import Request
from lmlt_arch.training.plan import planned


def test_the_public_names_are_the_documented_ones():
    page = (REPOSITORY / "docs" / "networks.md").read_text().partition("| Name | What it is |")[2]
    first_cells = " ".join(re.findall(r"(?m)^\| (`.*?`) \|", page))
    offered = {}
    exec("from lmlt_arch import *", offered)
    assert set(re.findall(r"`(\w+)[`(]", first_cells)) == offered.keys() - {"__builtins__"}


def test_calls_that_were_written_against_the_first_release_still_bind():
    calls = {
        lmlt_arch.load: {"path": 0, "device": 0, "precision": 0},
        lmlt_arch.upscale: {"image": 0, "weights": 0, "ensemble": 0, "max_pixels": 0},
        lmlt_arch.FFTLoss: {"loss_weight": 0, "reduction": 0},
        lmlt_arch.register_spandrel: {},
        main: {"arguments": 0},
    }
    for function, arguments in calls.items():
        assert list(inspect.signature(function).bind(**arguments).arguments) == list(arguments)


def test_the_docs_cover_every_command_and_option_key():
    docs = "".join(path.read_text() for path in (REPOSITORY / "docs").glob("*.md"))
    assert [name for name in COMMANDS if f"basicsr {name}" not in docs] == []
    sections = (schema.Options, schema.DatasetOptions, schema.PathOptions, schema.TrainOptions)
    sections += (schema.ValOptions, schema.LoggerOptions)
    documented = set(re.findall(r"`(\w+)`", (REPOSITORY / "docs" / "options.md").read_text()))
    assert {
        f.alias or key for each in sections for key, f in each.model_fields.items()
    } <= documented


@pytest.mark.slow
def test_a_wheel_built_without_a_compiler_trains_and_tests(data):
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(REPOSITORY / "lmlt_arch", "source/lmlt_arch", ignore=ignored)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, "source")
    no_compiler = os.environ | {"CC": "false", "CXX": "false"}
    process(sys.executable, "-m", "build", "--no-isolation", "source", env=no_compiler)
    (wheel,) = Path("source/dist").glob("*.whl")
    with pytest.raises(SystemExit, match="lacks these builds of the CPU kernel: generic"):
        check_wheel.main(wheel)
    zipfile.ZipFile(wheel).extractall("site")
    (metadata,) = Path("site").glob("*.dist-info")
    assert "License-Expression: MIT" in (metadata / "METADATA").read_text()
    assert (metadata / "licenses" / "LICENSE").read_text().startswith("MIT License")

    def from_wheel(*words):
        return process(
            sys.executable, "-m", "lmlt_arch", *words, env=os.environ | {"PYTHONPATH": "site"}
        )

    from_wheel("init", "workspace")
    assert Path("workspace/options/schema.json").exists()
    assert logged_steps(from_wheel("train", "-opt", train_file(data)))[-1] == 8
    log = from_wheel("test", "-opt", scoring_file(data, "experiments/run/models/net_g_best.pth"))
    assert "PyTorch path" in log and "PSNR" in log
    log = from_wheel("upscale", save_image(photo(20, 30), "photo.jpg"), "-o", "large.png")
    assert "LMLT_Tiny_sharp_x4" in log and pixels_of("large.png").shape == (80, 120, 3)


def test_tensorboard_serves_a_run(data, basicsr):
    basicsr("train", "-opt", train_file(data, logger__use_tb_logger=True))
    port = free_port()
    tensorboard = Path(sys.executable).with_name("tensorboard")
    command = [tensorboard, "--logdir", "tb_logger", "--host", "127.0.0.1", "--port", str(port)]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*command, "--load_fast=false"]) as server:
        tags = b""
        deadline = time.monotonic() + 90
        while b"l_freq" not in tags and server.poll() is None and time.monotonic() < deadline:
            try:
                tags = direct.open(f"http://127.0.0.1:{port}/data/plugin/scalars/tags").read()
            except OSError:
                time.sleep(0.3)
        server.terminate()
    assert b"losses/l_freq" in tags


def test_a_script_with_upstream_srmodel_gets_the_fft_loss_too(data):
    file = train_file(data, train__optim_g={"type": "Adam", "lr": 0.1})
    batch = {"lq": torch.rand(1, 3, 8, 8), "gt": torch.rand(1, 3, 16, 16)}
    with planned(Request(Path(file))) as plan:
        model = build_model(plan.for_basicsr())
    network = copy.deepcopy(model.net_g)
    output = network(batch["lq"])
    terms = [(output - batch["gt"]).abs().mean(), lmlt_arch.FFTLoss(0.05)(output, batch["gt"])]
    sum(terms).backward()
    model.feed_data(batch)
    model.optimize_parameters(1)
    assert type(model).__module__ == "basicsr.models.sr_model"
    assert model.log_dict == {"l_pix": terms[0].item(), "l_freq": terms[1].item()}
    assert torch.equal(model.net_g.head.weight.grad, network.head.weight.grad)


def test_a_fork_that_builds_the_fft_loss_itself_does_not_get_it_twice(data, monkeypatch):
    from basicsr.models.sr_model import SRModel

    def setup_schedulers(model):  # the last call of `init_training_settings`
        model.cri_fft = lmlt_arch.FFTLoss(0.05)

    monkeypatch.setattr(SRModel, "setup_schedulers", setup_schedulers)
    with planned(Request(Path(train_file(data)))) as plan:
        model = build_model(plan.for_basicsr())
    output, gt = torch.rand(2, 1, 3, 8, 8)
    assert model.cri_pix(output, gt) == (output - gt).abs().mean()


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}

    broken = []
    for page in (*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_the_changelog_and_the_citation_have_the_packages_version():
    version = re.search(r'(?m)^version = "(.*)"', (REPOSITORY / "pyproject.toml").read_text())[1]
    headings = re.findall(r"(?m)^## (.*)", (REPOSITORY / "CHANGELOG.md").read_text())
    assert headings[0] == version and all(re.fullmatch(r"\d+\.\d+\.\d+", h) for h in headings)
    assert yaml.safe_load((REPOSITORY / "CITATION.cff").read_text())["version"] == version
