"""`basicsr` as a real process that starts at once, from a server that has done the imports."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress

import pytest
from helpers import free_port

_IMPORTS = [
    "lmlt_arch.training.run",
    "lmlt_arch.training.dry_run",
    "torch._dynamo",
    "torch.utils.tensorboard",
]


def signals(*names):
    """Returns those of the signals that this system has."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def _run(words, environment, prelude, pipe):
    from lmlt_arch.cli.process import run

    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the suite itself may run under nohup
    for descriptor in (1, 2):
        os.dup2(pipe.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = ["basicsr", *words]
    exec(prelude, {})
    run()


class Forked:
    """In a process group of its own. `prelude` is Python that runs first."""

    def __init__(self, *words, prelude="", **environment):
        if sys.platform != "linux":
            pytest.skip("Only Linux can safely fork a process that has imported torch")
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_IMPORTS)
        reader, writer = context.Pipe(duplex=False)
        arguments = (list(map(str, words)), os.environ | environment, prelude, writer)
        self.process = context.Process(target=_run, args=arguments)
        self.process.start()
        self.pid = self.process.pid
        self.output = os.fdopen(os.dup(reader.fileno()))
        self.text = ""
        reader.close()
        writer.close()
        self.limit = threading.Timer(300, self._kill)
        self.limit.daemon = True
        self.limit.start()

    def read_until(self, word):
        for line in self.output:
            self.text += line
            if word in line:
                return
        raise AssertionError(f"It ended without {word}:\n{self.text[-3000:]}")

    def finish(self):
        """All that it printed."""
        self.text += self.output.read()
        self.process.join()
        self.limit.cancel()
        return self.text

    @property
    def returncode(self):
        return self.process.exitcode

    def _kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._kill()
        self.finish()
        self.output.close()


def two_ranks(*words, prelude="", **environment):
    """Started as srun would: nothing ends one process when the other fails."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= {"GLOO_SOCKET_IFNAME": "lo"} | environment
    return [Forked(*words, prelude=prelude, RANK=r, LOCAL_RANK=r, **job) for r in "01"]
