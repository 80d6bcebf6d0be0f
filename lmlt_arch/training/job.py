"""How the processes of a job agree, and learn of one another's failures.

All of it goes through the job's key-value store. A collective would wait for the GPU, and would
hang where a process has left.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from lmlt_arch.common.errors import UserError

PATIENCE = timedelta(hours=2)  # the others wait while the first process validates
POLL_SECONDS = 0.2
NOTICE_SECONDS, EXIT_SECONDS = 10, 120  # to see another's failure, and to save and leave
KEPT_VOTES = 10_000  # steps: more than any process can be ahead of another
_FAILURE = "failure"


class OtherProcessFailed(UserError):
    pass


class Stopped(SystemExit):
    """Every process raises it after the same step."""


class Alone:
    """A job of one process."""

    def highest(self, value: int) -> int:
        """The largest of every process's value. It returns once all have called it."""
        return value

    def stop_signal(self, step: int, own: int) -> int:
        """The signal for which all stop after `step`, or 0. It waits for no one."""
        return own

    def share(self, key: str, text: str) -> None:
        pass

    def shared(self, key: str) -> str | None:
        return None

    def failure(self) -> OtherProcessFailed | None:
        return None

    def leave_soon(self, message: str, seconds: float = EXIT_SECONDS) -> None:
        """Ends the process with this message, should it hang on its way out."""


class Job(Alone):
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.meetings, self.asked_to_stop = 0, False
        self.reported: str | None = None
        self.last_words: tuple[float, str] | None = None
        self.over = threading.Event()
        self.watcher = threading.Thread(target=self._watch, daemon=True)
        self.watcher.start()

    def highest(self, value: int) -> int:
        self.meetings += 1
        keys = [f"meeting {self.meetings} {rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], str(value))
        self._wait_until(lambda: self.store.check(keys))
        return max(int(self.store.get(key)) for key in keys)

    def stop_signal(self, step: int, own: int) -> int:
        """The first process to reach a step decides for all whether it is the last."""
        if self.reported:
            raise OtherProcessFailed(self.reported)
        undecided = step
        while own and not self.asked_to_stop:
            self.asked_to_stop = self._decide(undecided, own) != 0
            undecided += 1
        if self.rank == 0 and step >= KEPT_VOTES:
            self.store.delete_key(f"step {step - KEPT_VOTES}")
        return self._decide(step, 0)

    def _decide(self, step: int, proposal: int) -> int:
        return int(self.store.compare_set(f"step {step}", "", str(proposal)))

    def share(self, key: str, text: str) -> None:
        self.store.set(key, text.encode(errors="replace"))

    def shared(self, key: str) -> str | None:
        return self.store.get(key).decode() if self.store.check([key]) else None

    def failure(self) -> OtherProcessFailed | None:
        with suppress(RuntimeError):  # the store has ended with the first process
            self.reported = self.reported or self.shared(_FAILURE)
        return OtherProcessFailed(self.reported) if self.reported else None

    def leave_soon(self, message: str, seconds: float = EXIT_SECONDS) -> None:
        self.last_words = (time.monotonic() + seconds, message)

    def fail(self, message: str) -> None:
        """Tells the others, unless one of them was first."""
        if self.failure() is None:
            with suppress(RuntimeError):
                self.share(_FAILURE, f"Rank {self.rank} stopped the job: {message}")
            if self.rank == 0:  # the store may end with it
                time.sleep(5 * POLL_SECONDS)
        self.over.set()
        self.watcher.join(1)

    def finish(self) -> None:
        """No process leaves before all are done: a launcher ends the job when one does."""
        self.highest(0)
        self.over.set()
        self.watcher.join()
        self.store.add("left", 1)
        if self.rank == 0:  # the store may end with it
            self._wait_until(lambda: self.store.add("left", 0) == self.size)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE.total_seconds()
        while not condition():
            if self.reported:
                raise OtherProcessFailed(self.reported)
            if time.monotonic() > deadline:
                raise UserError(f"Another process of the job has not answered for {PATIENCE}.")
            time.sleep(0.01)

    def _watch(self) -> None:
        """Under NCCL, the main thread would wait for hours for a process that has left."""
        while not self.over.wait(POLL_SECONDS):
            if self.last_words is None:
                try:
                    self.reported = self.reported or self.shared(_FAILURE)
                except RuntimeError:
                    self.leave_soon("The first process of the job has ended.")
                if self.reported and self.last_words is None:
                    self.leave_soon(self.reported, NOTICE_SECONDS)
            elif time.monotonic() > self.last_words[0]:
                with suppress(OSError):
                    print(f"basicsr: {self.last_words[1]}", file=sys.stderr, flush=True)
                os._exit(1)
