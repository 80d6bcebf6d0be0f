"""Completes the record of a checkpoint from an earlier release, as it is read.

Such a checkpoint says little about its run, but the run's folder has a copy of the option file.
training/migration.py does the same for training states.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.option_file import Values, normalization_in, read_option_file


def migrated_training_record(record: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns the `training` entry of the checkpoint at `path` in today's form."""
    if "total_iter" in record:
        return record
    written = copied_options(path)
    if written is None:
        return record
    found = normalization_in(written)
    train = written["train"]
    with suppress(KeyError, TypeError, ValueError, AttributeError):  # the copy is not validated
        scheduled = sum(train["scheduler"].get("periods", ()))
        found["total_iter"] = int(max(train["total_iter"], scheduled))
        found["iter"] = int(path.stem.rpartition("_")[2])
    return found | record


def copied_options(file: Path) -> Values | None:
    """Returns the newest option file that was copied into the run of this checkpoint or state."""
    if file.parent.name not in ("models", "training_states"):
        return None
    copies = file.absolute().parent.parent.glob("*.y*ml")
    for copy in sorted(copies, key=lambda path: path.lstat().st_mtime, reverse=True):
        with suppress(UserError, OSError):
            written = read_option_file(copy)
            if all(isinstance(written.get(key), dict) for key in ("network_g", "train")):
                return written
    return None
