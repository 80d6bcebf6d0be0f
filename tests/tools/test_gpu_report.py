import sys
import tarfile
from importlib import metadata
from pathlib import Path

import gpu_bundle
import gpu_figures
import gpu_test
import pytest
from gpu_test import Part, Report
from helpers import process

from lmlt_arch import LMLT
from lmlt_arch.engine.cpu.inference import FusedKernel
from lmlt_arch.weights.loading import Loaded

# Its preparation ends only once the other checks have begun theirs.
MEETING = """
import pathlib, sys, time
name = sys.argv[1]
pathlib.Path(f"{name}.began").touch()
while name != "inference" and len(list(pathlib.Path().glob("*.began"))) < 3:
    time.sleep(0.01)
if name == "training":
    sys.stdin.read()
with open("order", "a") as order:
    print(name, file=order)
"""


def test_the_report_tells_passed_failed_and_unfinished_apart(workspace):
    Path("slow.py").write_text("import time\nprint('half way')\ntime.sleep(99)")
    report = Report("A GPU", workspace, seconds=2)
    report.run(Part("platform", "platform"))
    assert report.passed
    for name in ("absent", "slow", "this"):
        report.run(Part(name, name))
    text = gpu_test.REPORT.read_text()
    for ending in ("platform: passed", "absent: FAILED", "slow: stopped", "this: not started"):
        assert f"## {ending}" in text
    assert "half way" in text and not report.passed


def test_the_quick_form_prepares_side_by_side_and_times_alone(workspace):
    Path("meeting.py").write_text(MEETING)
    a, b, training, inference = (
        Part(n, f"meeting {n}") for n in ("a", "b", "training", "inference")
    )
    report = Report("A GPU", workspace, seconds=60)
    gpu_test.run_quick_form(report, [a, b], training, inference)
    assert report.passed and Path("order").read_text().split()[2:] == ["training", "inference"]


def test_a_slow_compiler_does_not_cost_the_timings_of_inference(workspace, monkeypatch):
    monkeypatch.setattr(gpu_test, "INFERENCE_SHARE", 0.99)
    Path("slow.py").write_text("import time\ntime.sleep(99)")
    slow = Part("slow", "slow")
    gpu_test.run_quick_form(Report("A GPU", workspace, 50), [slow], slow, Part("last", "platform"))
    text = gpu_test.REPORT.read_text()
    assert text.count("slow: stopped unfinished") == 2 and "last: passed" in text


def test_without_a_gpu_it_says_so_and_writes_nothing(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu_test.py"])
    monkeypatch.setattr(gpu_test.torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a GPU"):
        gpu_test.main()
    assert not gpu_test.REPORT.exists()


def test_the_check_sees_one_wrong_pixel(monkeypatch, capsys):
    def spoiled(backend, images, run=FusedKernel.run):
        output = run(backend, images)
        if images.shape[2] == 330:
            output[0, 0, 200, 7] += 0.1
        return output

    small = LMLT(8, 1).eval().requires_grad_(False)
    monkeypatch.setattr(gpu_figures, "untrained", lambda name: Loaded(name, small))
    assert gpu_figures.check(["small"])
    monkeypatch.setattr(FusedKernel, "run", spoiled)
    assert not gpu_figures.check(["small"]) and "WRONG" in capsys.readouterr().out


def test_a_bundle_has_what_we_need_but_not_torch():
    names = gpu_bundle.requirements("3.12").keys()
    assert names >= {"basicsr", "lmdb", "pydantic", "pydantic-core", "scikit-image", "tensorboard"}
    assert not [name for name in names if name.startswith(("nvidia", "triton", "pytest"))]
    assert "torch" not in names


@pytest.mark.slow
def test_the_quick_form_runs_from_a_bundle():
    """The target has all that is installed here but one small package, which is downloaded."""
    present = [each for each in metadata.distributions() if each.name != "tabulate"]
    Path("freeze.txt").write_text("".join(f"{each.name}=={each.version}\n" for each in present))
    process(sys.executable, gpu_bundle.__file__, "--has", "freeze.txt")
    with tarfile.open("dist/gpu-bundle.tar.gz") as bundle:
        bundle.extractall(filter="data")
    assert {each.name for each in metadata.distributions(path=["gpu-bundle"])} == {
        "lmlt-arch",
        "tabulate",
    }
    process(sys.executable, "gpu-bundle/gpu_test.py", "--quick", "--rehearse")
    text = gpu_test.REPORT.read_text()
    assert "install again, with a C++ compiler" in text  # so it was the bundle's copy that ran
    assert text.count(": right") == 4 and "Our speed-up" in text and "Launches" in text
