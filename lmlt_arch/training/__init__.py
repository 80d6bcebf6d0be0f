"""One run of `train` or `test`: its checks, data loading, resuming, logging and failures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    """What a command line asks of a run."""

    file: Path
    is_train: bool | None = None  # None means whichever the file is for
    forced: Sequence[str] = ()
    launcher: str | None = None  # None means that it is detected
    auto_resume: bool = False
    debug: bool = False
    runs: bool = True  # false for a benchmark, which leaves the run's folder alone
