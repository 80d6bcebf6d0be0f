"""What a run is asked for. The commands build this before they import BasicSR."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    file: Path
    training: bool | None = None  # None: whichever the file is for
    forced: Sequence[str] = ()
    launcher: str | None = None  # None: detected
    auto_resume: bool = False
    debug: bool = False
    runs: bool = True  # false for a benchmark, which leaves the run's folder alone
