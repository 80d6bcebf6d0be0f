"""Prints the messages and the progress of `upscale`, which goes on if nobody reads them."""

import os
import sys
from pathlib import Path
from typing import Any, TextIO

_BAR = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining} {desc}"


class _PipeSafeStream:
    """A stream whose pipe may close, as `| head` does."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> None:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:  # a closed pipe, which Windows reports as an invalid argument
            with open(os.devnull, "w") as nowhere:  # or Python's last flush would fail as well
                os.dup2(nowhere.fileno(), self.stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class Console:
    def __init__(self) -> None:
        self.out = _PipeSafeStream(sys.stdout)
        self.errors = _PipeSafeStream(sys.stderr)
        self.written = self.failures = self.begun = 0
        self.works: list[float] = []
        self.before = 0.0  # the work of the files ahead of this one
        self.bar: Any = None

    def say(self, text: str) -> None:
        self.out.write(f"{text}\n")

    def note(self, text: str) -> None:
        if self.bar:
            self.bar.clear()
        self.errors.write(f"{text}\n")

    def failed(self, text: str) -> None:
        self.failures += 1
        self.note(text)

    def wrote(self) -> None:
        self.written += 1

    def expect(self, works: list[float]) -> None:
        """Starts the progress bar. `works` says how long each file takes, in any one unit."""
        from tqdm import tqdm

        self.works = works
        if works:
            pause = 0.1 if sys.stderr.isatty() else 1  # a log keeps every update
            self.bar = tqdm(
                total=sum(works), file=self.errors, bar_format=_BAR, mininterval=pause, miniters=0
            )

    def begin(self, source: Path) -> None:
        self.before += self.works[self.begun - 1] if self.begun else 0
        self.begun += 1
        self.bar.set_description_str(f"{self.begun}/{len(self.works)} {source.name}", False)
        self.progress(0)

    def progress(self, done: float) -> None:
        """`done` is the finished share of the file that was begun last."""
        reached = self.before + self.works[self.begun - 1] * min(done, 1)
        self.bar.update(max(min(reached, self.bar.total) - self.bar.n, 0))

    def close(self) -> None:
        if self.bar:
            self.bar.close()
