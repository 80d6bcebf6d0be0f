import importlib.util
from pathlib import Path

import pytest
from helpers import REPOSITORY, train_file


@pytest.mark.slow
def test_the_demo_shows_progress_and_logs_the_rest(data, capsys):
    specification = importlib.util.spec_from_file_location("demo", REPOSITORY / "tools/demo.py")
    demo = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(demo)
    Path("results").mkdir()
    demo.basicsr("Training", "train", "-opt", train_file(data), iterations=8)
    title, *scores = "".join(capsys.readouterr()).splitlines()
    assert title == "Training" and [line.split()[1] for line in scores] == ["dB", "dB"]
    assert (
        "$ basicsr train -opt train.yml" in demo.LOG.read_text() and "l_pix" in demo.LOG.read_text()
    )
    with pytest.raises(SystemExit, match=r"(?s)no file or folder absent.*demo\.log"):
        demo.basicsr("Upscaling", "upscale", "absent", "-o", "out", "--weights", "net.pth")
