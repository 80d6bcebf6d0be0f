import importlib.util
import sys
from pathlib import Path

import pytest
from helpers import REPOSITORY

spec = importlib.util.spec_from_file_location("gpu_test", REPOSITORY / "tools/gpu_test.py")
tool = importlib.util.module_from_spec(spec)
spec.loader.exec_module(tool)


def test_the_report_tells_passed_failed_and_unfinished_apart(workspace):
    Path("slow.py").write_text("import time\nprint('half way')\ntime.sleep(99)")
    work = [tool.Part(name, name) for name in ("platform", "absent", "slow", "this")]
    assert not tool.write_report("A GPU", work, workspace, seconds=2)
    report = tool.REPORT.read_text()
    for ending in ("platform: passed", "absent: FAILED", "slow: stopped", "this: not started"):
        assert f"## {ending}" in report
    assert "half way" in report and tool.write_report("A GPU", work[:1], workspace, seconds=60)


def test_without_a_gpu_it_says_so_and_writes_nothing(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu_test.py"])
    monkeypatch.setattr(tool.torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a GPU"):
        tool.main()
    assert not tool.REPORT.exists()
