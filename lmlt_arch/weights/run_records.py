"""Reads what is known of a training run from the files in its folder."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.weights.checkpoints import Checkpoint, read_checkpoint, read_file

# A training state has BasicSR's four entries, and ours under this key, which BasicSR ignores.
STATE_KEY = "lmlt_arch"
STATE_FORMAT = 1


def models_folder(name: str) -> Path:
    return Path("experiments", name, "models")


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    matches = ((re.fullmatch(pattern, path.name), path) for path in folder.glob("*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def numbered_states(run: Path) -> dict[int, Path]:
    """Returns the training states in a run's folder by their iteration, oldest first."""
    return _numbered(run / "training_states", r"([0-9]+)\.state")


def latest_weights(folder: Path) -> Path | None:
    """Returns the newest checkpoint. net_g_latest.pth is stale once a finished run is extended."""
    last = list(_numbered(folder, r"net_g_([0-9]+)\.pth").values())[-1:]
    files = [file for file in (folder / "net_g_latest.pth", *last) if file.is_file()]
    return max(files, key=lambda file: file.stat().st_mtime, default=None)


def unfinished(checkpoint: Checkpoint) -> dict[str, int] | None:
    """Returns `iter` and `total_iter` if the weights are from before the end of their run."""
    record = checkpoint.training
    if record.get("iter") == "best" and checkpoint.path.parent.name == "models":
        with suppress(UserError):  # the best weights are as finished as their run is
            latest = latest_weights(checkpoint.path.parent)
            record = read_checkpoint(latest).training if latest else record
    reached = record.get("iter")
    total = record.get("total_iter")
    if isinstance(reached, int) and isinstance(total, int) and reached < total:
        return {"iter": reached, "total_iter": total}
    return None


def best_record(path: Path) -> dict[str, Any]:
    """Returns the score that net_g_best.pth was saved for. It is empty if there is no such file."""
    with suppress(UserError):
        return read_file(path).get("best", {})
    return {}
