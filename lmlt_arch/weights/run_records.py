"""What is known of the run that a checkpoint comes from."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.option_file import Options, read_option_file
from lmlt_arch.weights.checkpoints import Checkpoint, read_checkpoint


def numbered_weights(folder: Path) -> dict[int, Path]:
    steps = ((re.fullmatch("net_g_([0-9]+)", f.stem), f) for f in folder.glob("net_g_*.pth"))
    return {int(step[1]): file for step, file in steps if step}


def latest_weights(folder: Path) -> Path | None:
    """The file called latest is written at the end, and is stale once the run has gone on."""
    numbered, final = numbered_weights(folder), folder / "net_g_latest.pth"
    files = [final] if final.is_file() else []
    files += [numbered[max(numbered)]] if numbered else []
    return max(files, key=lambda file: file.stat().st_mtime, default=None)


def copied_options(file: Path) -> Options | None:
    """The newest option file that was copied into the run of this checkpoint or state."""
    if file.parent.name not in ("models", "training_states"):
        return None
    copies = file.absolute().parent.parent.glob("*.y*ml")
    for copy in sorted(copies, key=lambda path: path.lstat().st_mtime, reverse=True):
        with suppress(UserError, OSError):
            options = read_option_file(copy)
            if all(isinstance(options.get(key), dict) for key in ("network_g", "train")):
                return options
    return None


def planned_iterations(train: Options) -> int:
    """A run that ends before its schedule does has not finished either."""
    return int(max(train["total_iter"], sum(train["scheduler"].get("periods", ()))))


def normalization_in(written: Options) -> Options:
    """The `mean` and `std` of an unvalidated file's training set, or else of its first set."""
    sets = written.get("datasets")
    sections = [sets.get("train"), *sets.values()] if isinstance(sets, dict) else []
    section = next((each for each in sections if isinstance(each, dict)), {})
    return {key: section[key] for key in ("mean", "std") if section.get(key)}


def training_record(checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's `training` entry. An older one is completed from its run's option file."""
    record: dict[str, Any] = {}
    if "total_iter" not in checkpoint.training and (options := copied_options(checkpoint.path)):
        record = normalization_in(options)
        with suppress(KeyError, TypeError, ValueError, AttributeError):  # it is not validated
            record["total_iter"] = planned_iterations(options["train"])
            record["iter"] = int(checkpoint.path.stem.rpartition("_")[2])
    return record | checkpoint.training


def unfinished(checkpoint: Checkpoint) -> dict[str, int] | None:
    """`iter` and `total_iter`, for weights from before the end of their run."""
    record = training_record(checkpoint)
    if record.get("iter") == "best" and checkpoint.path.parent.name == "models":
        with suppress(UserError):  # the best weights count as their run does
            latest = latest_weights(checkpoint.path.parent)
            record = training_record(read_checkpoint(latest)) if latest else record
    reached, total = record.get("iter"), record.get("total_iter")
    if isinstance(reached, int) and isinstance(total, int) and reached < total:
        return {"iter": reached, "total_iter": total}
    return None
