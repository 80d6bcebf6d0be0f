import subprocess
import sys
from pathlib import Path

import pytest
from forked import Forked
from helpers import train_file

from lmlt_arch.training.folders import locked

TAKE_TURNS = """
import sys
from pathlib import Path
from lmlt_arch.common.files import file_lock

print(flush=True)
sys.stdin.read()
for _ in range(500):
    with file_lock(Path("lock"), timeout=-1), open("count", "r+") as file:
        count = int(file.read())
        file.seek(0)
        file.write(str(count + 1))
"""


def test_processes_take_turns_although_each_removes_the_lock_file():
    Path("count").write_text("0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    runs = [subprocess.Popen([sys.executable, "-c", TAKE_TURNS], **pipes) for _ in range(4)]
    for run in runs:  # all are ready before any starts
        run.stdout.readline()
        run.stdout.close()
    for run in runs:
        run.stdin.close()
    assert [run.wait(120) for run in runs] == [0] * 4
    assert Path("count").read_text() == "2000" and not Path("lock").exists()


@pytest.mark.parametrize("folder", ["link/run", "file/run"])
def test_a_folder_that_cannot_be_made_is_an_error_and_not_tried_for_ever(folder):
    Path("link").symlink_to("unmounted/disk")
    Path("file").touch()
    with pytest.raises(OSError, match=folder.split("/")[0]), locked(Path(folder)):
        pass
    assert not Path("unmounted").exists()


WITHOUT_LOCKS = """
import errno, fcntl
def refuse(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = refuse
"""
HOLD = """
import sys
from pathlib import Path
from lmlt_arch.training.folders import locked
with locked(Path("experiments/run")):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_without_locks_a_live_run_keeps_its_folder_and_a_killed_one_frees_it(data):
    Path("experiments/run").mkdir(parents=True)
    Path("experiments/run/live.log").touch()
    command = ("train", "-opt", train_file(data, steps=1))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WITHOUT_LOCKS + HOLD], **pipes) as live:
        assert live.stdout.readline() == "held\n"
        with Forked(*command, prelude=WITHOUT_LOCKS) as second:
            assert "Another run is using" in second.finish() and second.returncode == 1
        assert Path("experiments/run/live.log").exists()
        live.kill()
    with Forked(*command, prelude=WITHOUT_LOCKS) as third:
        assert "End of training" in third.finish() and third.returncode == 0
    assert not list(Path("experiments").glob(".*"))
