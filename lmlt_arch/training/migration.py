"""Brings a training state of an earlier release, or of upstream BasicSR, into today's form.

resume.py calls this as it reads a state, so no other code knows the older forms.
weights/migration.py does the same for checkpoints.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.config import settings as flat
from lmlt_arch.config.option_file import Values
from lmlt_arch.config.schema import Options
from lmlt_arch.config.settings import BATCH, DRAWS, Settings
from lmlt_arch.images.depth import FULL_RANGE
from lmlt_arch.training.file_contents import with_contents
from lmlt_arch.weights.checkpoints import Checkpoint
from lmlt_arch.weights.input_range import InputRange
from lmlt_arch.weights.migration import copied_options
from lmlt_arch.weights.run_records import STATE_FORMAT, STATE_KEY


def migrated_state(
    state: dict[str, Any],
    path: Path,
    checkpoint: Checkpoint | None,
    written: Values,
    options: Options,
) -> dict[str, Any]:
    """Returns the state with every entry of ours. `written` and `options` are the resuming file."""
    stored = state.get(STATE_KEY, {})
    if stored.get("format", STATE_FORMAT) > STATE_FORMAT:
        raise UserError(f"{path} was written by a newer lmlt-arch. Upgrade to resume it.")
    defaults: dict[str, Any] = {
        "seed": None,
        "optimizer": "Adam",  # the only one that BasicSR knows
        "counters": [[] for _ in state["optimizers"]],
        "training_weights": [],
        "scaler": {},
        "scores": {},
        "best": {},
        "history": [],
        "origin": None,
    }
    own = defaults | stored

    if "settings" in stored:
        # The digest is of the settings as they were stored, so that it does not change.
        own.setdefault("experiment", flat.digest(flat.identity(own["settings"]), own["history"]))
        trained = InputRange.read(checkpoint.training if checkpoint else {})
        own.setdefault("white_level", trained.white_level)
    else:
        settings = _settings_from_copy(path) if stored else None
        if settings is None:
            settings = flat.settings_of(written)
            # An edit cannot be ruled out, so `report` must not average it with an unedited run.
            own["history"] = [*own["history"], [state["iter"], None]]
        own["settings"] = _corrected(settings, stored, checkpoint, options)
        own["experiment"] = None
        own["white_level"] = FULL_RANGE  # whatever its values were

    # Earlier releases stored the defaults of classes, and no digests of weights.
    own["settings"] = with_contents(flat.without_defaults(own["settings"]), options.path)
    return state | {STATE_KEY: own}


def _settings_from_copy(path: Path) -> Settings | None:
    with suppress(UserError):
        written = copied_options(path)
        if written:
            return flat.settings_of(written)
    return None


def _corrected(
    settings: Settings, stored: dict[str, Any], checkpoint: Checkpoint | None, options: Options
) -> Settings:
    """Lets the state and its checkpoint outrank an option file, which may have been edited."""
    settings = dict(settings)
    if "data" in stored:
        settings[BATCH] = stored["data"]["batch"]
        settings[DRAWS] = stored["data"]["draws"]
    if checkpoint and checkpoint.network_g:
        settings = flat.with_network(settings, checkpoint.network_g)
    # Such a run scored its images while they were normalized, so its best scores do not compare.
    if any(key.endswith((".mean", ".std")) for key in settings):
        for metric in options.val.metrics:
            settings[f"val.metrics.{metric}.on_normalized_images"] = True
    return settings
