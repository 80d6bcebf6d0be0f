import subprocess
import sys
from pathlib import Path

import pytest

from lmlt_arch.common.locks import held

TAKE_TURNS = """
import sys
from contextlib import suppress
from pathlib import Path
from lmlt_arch.common.locks import held

print(flush=True)
sys.stdin.read()
for _ in range(2000):
    with held(Path("folder"), wait=True), open("count", "r+") as file:
        count = int(file.read())
        file.seek(0)
        file.write(str(count + 1))
    with suppress(OSError):
        Path("folder").rmdir()
"""


def test_processes_take_turns_although_each_removes_the_folder():
    Path("count").write_text("0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    runs = [subprocess.Popen([sys.executable, "-c", TAKE_TURNS], **pipes) for _ in range(4)]
    for run in runs:  # all are ready before any starts
        run.stdout.readline(), run.stdout.close()
    for run in runs:
        run.stdin.close()
    assert [run.wait(120) for run in runs] == [0] * 4
    assert Path("count").read_text() == "8000"


@pytest.mark.parametrize("folder", ["link", "link/run", "file", "file/run"])
def test_a_folder_that_cannot_be_made_is_an_error_and_not_tried_for_ever(folder):
    Path("link").symlink_to("unmounted/disk")
    Path("file").touch()
    with pytest.raises(OSError, match=folder.split("/")[0]), held(Path(folder)):
        pass
    assert not Path("unmounted").exists()
